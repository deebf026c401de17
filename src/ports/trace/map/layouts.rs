//! What a map's rules do to a tensor's shape. Each gives `None` if its rule does not fit.

use std::ops::Range;

use serde::Deserialize;

use crate::tensor::Tensor;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Split {
    /// The last, if it is left out.
    axis: Option<usize>,
    /// One may be -1, for whatever is left.
    sizes: Vec<i64>,
}

impl Split {
    pub fn parts(&self, tensor: &Tensor) -> Option<Vec<Tensor>> {
        let axis = self.axis.or(tensor.shape().len().checked_sub(1))?;
        let length = *tensor.shape().get(axis)?;
        let mut known = self.sizes.iter().filter(|&&size| size != -1);
        let rest = known.try_fold(length, |rest, &size| rest.checked_sub(usize::try_from(size).ok()?))?;
        let sizes: Vec<usize> =
            self.sizes.iter().map(|&size| usize::try_from(size).unwrap_or(rest)).collect();
        let part = |start: &mut usize, size: &usize| {
            *start += size;
            Some(tensor.slice(axis, *start - size..*start))
        };
        (sizes.iter().sum::<usize>() == length).then(|| sizes.iter().scan(0, part).collect())
    }
}

fn are_alike(parts: &[Tensor], shape: impl Fn(&Tensor) -> Option<&[usize]>) -> bool {
    let is_like_the_first = |part| shape(part).is_some() && shape(part) == shape(&parts[0]);
    parts.iter().all(|part| is_like_the_first(part) && part.dtype() == parts[0].dtype())
}

/// Side by side, along the last axis.
pub fn joined(parts: &[Tensor]) -> Option<Tensor> {
    fn rows(part: &Tensor) -> Option<&[usize]> {
        part.shape().split_last().map(|(_, rows)| rows)
    }
    let leading = rows(parts.first()?).filter(|_| are_alike(parts, rows))?;
    let count = leading.iter().product();
    let turned: Vec<_> =
        parts.iter().map(|part| part.reshape(&[count, part.width()]).permute(&[1, 0])).collect();
    let whole = Tensor::concat(&turned);
    Some(whole.permute(&[1, 0]).reshape(&[leading, &whole.shape()[..1]].concat()))
}

/// In the dtype of the parts, as an all-reduce gives it.
pub fn summed(parts: &[Tensor]) -> Option<Tensor> {
    let first = parts.first().filter(|_| are_alike(parts, |part| Some(part.shape())))?;
    let mut total = first.to_f64();
    for part in &parts[1..] {
        total.iter_mut().zip(part.to_f64()).for_each(|(total, term)| *total += term);
    }
    Some(Tensor::new(first.shape(), total).cast(first.dtype()))
}

/// Moves the first `rotated` channels from adjacent pairs to transformers' two halves.
pub fn as_halves(tensor: &Tensor, rotated: usize) -> Option<Tensor> {
    let width = tensor.width();
    if rotated == 0 || rotated % 2 == 1 || rotated > width || tensor.len() == 0 {
        return None;
    }
    let order: Vec<usize> =
        (0..rotated).step_by(2).chain((1..rotated).step_by(2)).chain(rotated..width).collect();
    let channels = tensor.reshape(&[tensor.len() / width, width]).permute(&[1, 0]);
    Some(channels.take(&order).permute(&[1, 0]).reshape(tensor.shape()))
}

/// One length may be -1, for whatever is left.
pub fn resolve_shape(shape: &[i64], elements: usize) -> Option<Vec<usize>> {
    let known = shape
        .iter()
        .filter(|&&dim| dim != -1)
        .try_fold(1_usize, |product, &dim| product.checked_mul(usize::try_from(dim).ok()?))?;
    let rest = elements.checked_div(known)?;
    let resolved: Vec<usize> = shape.iter().map(|&dim| usize::try_from(dim).unwrap_or(rest)).collect();
    (shape.iter().filter(|&&dim| dim == -1).count() <= 1 && resolved.iter().product::<usize>() == elements)
        .then_some(resolved)
}

/// `START:END` as Python reads it, but not past the end and not empty.
pub fn resolve_range(bounds: &str, length: usize) -> Option<Range<usize>> {
    let bound = |text: &str, default: usize| match text.trim() {
        "" => Some(default),
        number => number.parse::<isize>().ok().and_then(|number| {
            if number < 0 { length.checked_add_signed(number) } else { Some(number.unsigned_abs()) }
        }),
    };
    let (start, end) = bounds.split_once(':')?;
    Some(bound(start, 0)?..bound(end, length)?).filter(|range| !range.is_empty() && range.end <= length)
}
