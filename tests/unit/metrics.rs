//! The fast kernels against plain f64 loops.

use approx::assert_relative_eq;
use proptest::prelude::*;

use super::{noise, seeded};
use crate::judge::metrics::{Difference, row_sums};
use crate::plan::Tolerance;
use crate::tensor::{DType, Tensor};

const TOLERANCE: Tolerance = Tolerance { atol: 0.01, rtol: 0.01 };

fn floats() -> impl Strategy<Value = DType> {
    prop::sample::select(vec![DType::F64, DType::F32, DType::F16, DType::Bf16])
}

fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_difference_is_the_plain_one_on_any_number_of_threads(
        count in 1..200_000_usize,
        dtypes in prop_oneof![Just([DType::F32; 2]), [floats(), floats()]],
        specials in prop::collection::vec((any::<prop::sample::Index>(), 0..3_usize, 0..3_usize), 0..3),
        seed: u64,
    ) {
        let mut reference = noise(seed, count);
        let mut actual: Vec<f64> = reference.iter().zip(noise(!seed, count)).map(|(value, error)| value + 0.007 * error).collect();
        for (at, own, other) in specials {
            [actual[at.index(count)], reference[at.index(count)]] = [own, other].map(|kind| [f64::NAN, f64::INFINITY, 1.0][kind]);
        }
        let (actual, reference) = (Tensor::new(&[count], actual).cast(dtypes[0]), Tensor::new(&[count], reference).cast(dtypes[1]));
        let fast = on_threads(1, || Difference::of(&actual, &reference, TOLERANCE));
        prop_assert_eq!(fast, on_threads(3, || Difference::of(&actual, &reference, TOLERANCE)));

        let plain = Difference::plainly(&actual.to_f64(), &reference.to_f64(), TOLERANCE, 0);
        assert_relative_eq!(fast.squared_error, plain.squared_error, max_relative = 1e-10);
        assert_relative_eq!(fast.reference_energy, plain.reference_energy, max_relative = 1e-10);
        assert_relative_eq!(fast.actual_energy, plain.actual_energy, max_relative = 1e-10);
        let counts = |of: Difference| (of.max_absolute, of.misses, of.first_miss, of.not_finite, of.first_not_finite);
        prop_assert_eq!(counts(fast), counts(plain));
    }

    #[test]
    fn row_sums_are_the_plain_ones(rows in 1..120_usize, width in 1..1500_usize, dtype in floats(), seed: u64) {
        let [tensor, truth] = [seed, !seed].map(|seed| Tensor::new(&[rows, width], noise(seed, rows * width)).cast(dtype));
        let sums = on_threads(3, || row_sums(&tensor, &truth, width));
        prop_assert_eq!(&sums, &on_threads(1, || row_sums(&tensor, &truth, width)));
        for ((own, other), sums) in tensor.to_f64().chunks(width).zip(truth.to_f64().chunks(width)).zip(sums) {
            let plain = |term: fn(f64, f64) -> f64| own.iter().zip(other).map(|(own, other)| term(own - other, *other)).sum::<f64>();
            assert_relative_eq!(sums.squared_error, plain(|error, _| error * error), epsilon = 1e-9);
            assert_relative_eq!(sums.energy, plain(|_, truth| truth * truth), epsilon = 1e-9);
            assert_relative_eq!(sums.along_truth, plain(|error, truth| error * truth), epsilon = 1e-9);
            assert_relative_eq!(sums.error, plain(|error, _| error), epsilon = 1e-9);
        }
    }
}
