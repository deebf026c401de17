//! The 8-bit floats. Each has so few values that a table holds them all.

use std::sync::LazyLock;

use super::DType;

type Table = [f64; 256];

fn value(dtype: DType, bits: u8) -> f64 {
    let (mantissa_bits, bias) = match dtype {
        DType::F8E4M3 => (3, 7),
        DType::F8E4M3Fnuz => (3, 8),
        DType::F8E5M2 => (2, 15),
        DType::F8E5M2Fnuz => (2, 16),
        // E8M0 is an exponent alone, with no sign and no zero.
        _ => return if bits == 0xFF { f64::NAN } else { 2_f64.powi(i32::from(bits) - 127) },
    };
    let (sign, magnitude) = (if bits < 0x80 { 1.0 } else { -1.0 }, bits & 0x7F);
    let exponent = i32::from(magnitude >> mantissa_bits);
    let fraction = f64::from(magnitude % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
    match dtype {
        DType::F8E4M3 if magnitude == 0x7F => f64::NAN,
        DType::F8E5M2 if magnitude == 0x7C => sign * f64::INFINITY,
        DType::F8E5M2 if magnitude > 0x7C => f64::NAN,
        DType::F8E4M3Fnuz | DType::F8E5M2Fnuz if bits == 0x80 => f64::NAN,
        _ if exponent == 0 => sign * fraction * 2_f64.powi(1 - bias),
        _ => sign * (1.0 + fraction) * 2_f64.powi(exponent - bias),
    }
}

/// The value of each bit pattern.
pub fn table(dtype: DType) -> &'static Table {
    const KINDS: [DType; 5] =
        [DType::F8E4M3, DType::F8E4M3Fnuz, DType::F8E5M2, DType::F8E5M2Fnuz, DType::F8E8M0];
    static TABLES: LazyLock<[Table; 5]> =
        LazyLock::new(|| KINDS.map(|dtype| std::array::from_fn(|bits| value(dtype, bits as u8))));
    &TABLES[KINDS.iter().position(|&kind| kind == dtype).expect("the dtype is an 8-bit float")]
}

/// Rounds to nearest even. What is too large becomes the largest finite value.
pub fn round(dtype: DType, numbers: impl Iterator<Item = f64>) -> Vec<u8> {
    let value = |bits: u8| table(dtype)[usize::from(bits)];
    let nan = (0..=u8::MAX).find(|&bits| value(bits).is_nan()).unwrap_or_default();
    let mut ascending: Vec<u8> = (0..=u8::MAX).filter(|&bits| value(bits).is_finite()).collect();
    ascending.sort_by(|&a, &b| value(a).total_cmp(&value(b)));
    let nearest = |number: f64| {
        let above = ascending.partition_point(|&bits| value(bits).total_cmp(&number).is_lt());
        let (low, high) = (ascending[above.saturating_sub(1)], ascending[above.min(ascending.len() - 1)]);
        let midpoint = (value(low) + value(high)) / 2.0;
        if number < midpoint || number == midpoint && high % 2 == 1 { low } else { high }
    };
    numbers.map(|number| if number.is_nan() { nan } else { nearest(number) }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_keeps_each_value_and_takes_ties_to_even() {
        for dtype in [DType::F8E4M3, DType::F8E4M3Fnuz, DType::F8E5M2, DType::F8E5M2Fnuz, DType::F8E8M0] {
            let finite: Vec<u8> = (0..=255).filter(|&bits| value(dtype, bits).is_finite()).collect();
            assert_eq!(round(dtype, finite.iter().map(|&bits| value(dtype, bits))), finite, "{dtype}");
        }
        let rounded = round(DType::F8E4M3, [17.0, 19.0, -17.1, 1e9].into_iter());
        let values: Vec<f64> = rounded.into_iter().map(|bits| value(DType::F8E4M3, bits)).collect();
        assert_eq!(values, [16.0, 20.0, -18.0, 448.0]);
    }
}
