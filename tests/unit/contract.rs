//! Each rule of the numeric contract, on tensors built to need it.

use half::bf16;

use super::noise;
use crate::judge::tokens::{Logits, Tokens};
use crate::judge::{Assessment, assess};
use crate::plan::{Expected, Noise, StageId, Status};
use crate::tensor::{DType, Tensor};

const ROWS: usize = 256;
const WIDTH: usize = 64;

fn matrix(values: Vec<f64>) -> Tensor {
    Tensor::new(&[values.len() / WIDTH, WIDTH], values)
}

/// Each element off by `size` of its row's scale, at random.
fn perturbed(truth: &[f64], size: f64, seed: u64) -> Vec<f64> {
    let rows = truth
        .chunks(WIDTH)
        .flat_map(|row| [(row.iter().map(|value| value * value).sum::<f64>() / WIDTH as f64).sqrt(); WIDTH]);
    truth
        .iter()
        .zip(rows)
        .zip(noise(seed, truth.len()))
        .map(|((value, scale), error)| value + size * scale * error)
        .collect()
}

fn expect(truth: &Tensor, baseline: &Tensor, dtype: DType) -> Expected {
    Expected {
        dtype: Some(dtype),
        ..Expected::new(StageId::default(), truth.clone(), Noise::Baseline(baseline.clone()))
    }
}

fn in_bf16(truth: &[f64], actual: Vec<f64>) -> Assessment {
    assess(
        &matrix(actual),
        &expect(&matrix(truth.to_vec()), &matrix(perturbed(truth, 0.005, 1)), DType::Bf16),
        None,
    )
}

fn breached(assessment: &Assessment) -> Vec<&str> {
    assessment
        .report
        .statistics
        .iter()
        .filter(|statistic| statistic.ratio.0 > statistic.limit)
        .map(|statistic| statistic.name.as_str())
        .collect()
}

#[test]
fn noise_like_the_baselines_passes_and_three_times_as_much_fails() {
    let truth = noise(0, ROWS * WIDTH);
    assert_eq!(in_bf16(&truth, perturbed(&truth, 0.005, 2)).report.status, Status::Pass);
    assert_eq!(breached(&in_bf16(&truth, perturbed(&truth, 0.015, 2))), ["whole tensor", "typical row"]);
}

#[test]
fn one_huge_token_hides_neither_one_wrong_row_nor_all_the_others() {
    let mut truth = noise(0, ROWS * WIDTH);
    truth[..WIDTH].iter_mut().for_each(|value| *value *= 1000.0);
    let mut one_wrong = perturbed(&truth, 0.005, 2);
    one_wrong[7 * WIDTH..8 * WIDTH].copy_from_slice(&perturbed(&truth, 0.5, 3)[7 * WIDTH..8 * WIDTH]);
    let assessment = in_bf16(&truth, one_wrong);
    assert_eq!(breached(&assessment), ["worst row"]);
    assert_eq!(assessment.breach.unwrap().coordinates[0], 7);

    let mut others_wrong = perturbed(&truth, 0.015, 2);
    others_wrong[..WIDTH].copy_from_slice(&perturbed(&truth, 0.005, 2)[..WIDTH]);
    assert_eq!(breached(&in_bf16(&truth, others_wrong)), ["typical row"]);
}

#[test]
fn a_faint_scale_that_the_norm_misses_is_caught_as_bias() {
    let truth = noise(0, ROWS * WIDTH);
    let scaled = perturbed(&truth, 0.005, 2).into_iter().map(|value| value * 1.0075).collect();
    assert_eq!(breached(&in_bf16(&truth, scaled)), ["bias"]);
}

#[test]
fn a_floor_of_zero_still_allows_one_rounding_and_no_more() {
    let truth = matrix(noise(0, ROWS * WIDTH));
    let verdict = |dtype| assess(&truth.cast(dtype), &expect(&truth, &truth, DType::F32), None).report.status;
    assert_eq!([DType::F32, DType::F16].map(verdict), [Status::Pass, Status::Fail]);
}

#[test]
fn a_plain_f32_loop_over_a_wide_norm_is_honest() {
    let width = 4096;
    let rows: Vec<f32> = noise(0, 64 * width).into_iter().map(|value| value as f32).collect();
    let normed = |sum: &dyn Fn(&[f32]) -> f64| {
        let scaled = rows.chunks(width).flat_map(|row| {
            let scale = (sum(row) / width as f64).sqrt().recip();
            row.iter().map(move |&value| f64::from(value) * scale)
        });
        Tensor::new(&[64, width], scaled.collect())
    };
    let truth = normed(&|row| row.iter().map(|&value| f64::from(value).powi(2)).sum());
    let looped =
        normed(&|row| row.iter().fold(0.0_f32, |sum, value| sum + value * value).into()).cast(DType::F32);
    let report = assess(&looped, &expect(&truth, &truth.cast(DType::F32), DType::F32), None).report;
    assert!(report.own_error.unwrap().0 > 2e-7, "the loop is many times less exact than one rounding");
    assert_eq!(report.status, Status::Pass);
}

#[test]
fn a_plain_f32_loop_over_a_deep_matmul_is_honest() {
    let (rows, depth, width) = (256, 12288, 16);
    let [x, weights] = [(0, rows), (1, width)].map(|(seed, count)| {
        noise(seed, count * depth).into_iter().map(|value| value as f32).collect::<Vec<_>>()
    });
    let product = |dot: &dyn Fn(&[f32], &[f32]) -> f64| {
        let sums = x.chunks(depth).flat_map(|row| weights.chunks(depth).map(move |column| dot(row, column)));
        Tensor::new(&[rows, width], sums.collect())
    };
    let truth = product(&|a, b| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum());
    let looped =
        product(&|a, b| a.iter().zip(b).fold(0.0_f32, |sum, (a, b)| sum + a * b).into()).cast(DType::F32);
    let verdict = |longest_sum| {
        let expected = Expected { longest_sum, ..expect(&truth, &truth.cast(DType::F32), DType::F32) };
        assess(&looped, &expected, None).report.status
    };
    assert_eq!([depth, width].map(verdict), [Status::Pass, Status::Fail]);
}

#[test]
fn a_floor_that_is_not_finite_or_is_huge_judges_nothing() {
    let truth = noise(0, ROWS * WIDTH);
    let mut overflowed = truth.clone();
    overflowed[5] = f64::INFINITY;
    for baseline in [overflowed, vec![f64::NAN; truth.len()], perturbed(&truth, 0.5, 1)] {
        let expected = expect(&matrix(truth.clone()), &matrix(baseline), DType::F16);
        assert_eq!(
            assess(&matrix(perturbed(&truth, 0.001, 2)), &expected, None).report.status,
            Status::NotRun
        );
    }
}

#[test]
fn a_nan_in_the_port_alone_is_a_breach_unless_its_row_is_padding() {
    let mut truth = noise(0, 4 * WIDTH);
    let mut actual = truth.clone();
    actual[WIDTH + 3] = f64::NAN;
    assert_eq!(in_bf16(&truth, actual.clone()).breach.unwrap().flat_index, Some(WIDTH + 3));

    truth[WIDTH..2 * WIDTH].fill(0.0);
    let masked_rows = Some(Tensor::new(&[4], vec![0_u8, 1, 0, 0]));
    let expected = Expected { masked_rows, ..expect(&matrix(truth.clone()), &matrix(truth), DType::F32) };
    assert_eq!(assess(&matrix(actual), &expected, None).report.status, Status::Pass);
}

#[test]
fn integers_must_be_equal_however_large() {
    let [a, b] = [0, 1].map(|more| Tensor::new(&[2], vec![3, (1_i64 << 60) + more]));
    assert_eq!(assess(&a, &expect(&b, &b, DType::F32), None).breach.unwrap().flat_index, Some(1));
}

#[test]
fn a_token_may_differ_only_as_a_near_tie_and_only_as_the_ports_own_argmax() {
    let logits = |values: [f32; 3]| Tensor::new(&[1, 3], values.map(bf16::from_f32).to_vec());
    // The baseline's largest error is 1/16, so margins up to 1/8 are ties.
    let expected = expect(&logits([1.0, 0.90625, 0.5]), &logits([1.0625, 0.90625, 0.5]), DType::Bf16);
    let verdict = |own: [f32; 3], token: u32| {
        let mut tokens = Tokens::default();
        tokens.add(Logits::new(&logits(own), &expected, true), token);
        tokens.followed.push(token);
        (tokens.verdict(&StageId::default(), &[token], &[], true).0.status, tokens.steps[0].near_tie)
    };
    assert_eq!(verdict([1.0, 0.9, 0.5], 0), (Status::Pass, false));
    assert_eq!(verdict([0.9, 1.0, 0.5], 1), (Status::Pass, true));
    assert_eq!(verdict([0.9, 0.9, 1.0], 2), (Status::Fail, false));
    assert_eq!(verdict([1.0, 1.0, 0.5], 1).0, Status::Fail, "the lowest id wins a tie");
}
