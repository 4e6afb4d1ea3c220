//! How close a result must be. `docs/testing.md` states the rule.

use super::Array;
use burn::tensor::DType;

/// The relative distance between neighbouring values of a type.
fn step(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-7),
        DType::F16 => 2f64.powi(-10),
        DType::F64 => f64::EPSILON,
        _ => f64::from(f32::EPSILON),
    }
}

/// NaN is infinitely wrong, and so is any infinity but the expected one.
fn error(got: f64, expected: f64) -> f64 {
    match (got - expected).abs() {
        _ if got == expected => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

/// One of the results of the two passes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quantity {
    Out,
    Lse,
    Dq,
    Dk,
    Dv,
    /// The gradient of the learned array with this number.
    DLearned(usize),
}

impl Quantity {
    /// How many times the error of unfused attention it may have.
    fn allowance(self) -> f64 {
        match self {
            Self::Out | Self::Lse => 2.0,
            Self::Dq | Self::Dk | Self::Dv | Self::DLearned(_) => 3.0,
        }
    }

    /// What it is rounded to, in a call on tensors of type `inputs`.
    pub fn dtype(self, inputs: DType) -> DType {
        match self {
            Self::Out | Self::Dq | Self::Dk | Self::Dv => inputs,
            Self::DLearned(_) if inputs == DType::F64 => inputs,
            Self::Lse | Self::DLearned(_) => DType::F32,
        }
    }
}

/// An exact result, and how far a computed one may be from it.
pub struct Truth {
    name: Quantity,
    exact: Array,
    allowed: f64,
    /// Added where the exact value is zero because terms of order one cancel.
    floor: f64,
}

impl Truth {
    /// `unfused` is the result of unfused attention, whose error counts as at least `expected_error`.
    pub fn new(name: Quantity, exact: Array, unfused: &Array, expected_error: f64, dtype: DType) -> Self {
        let errors = unfused.values.iter().zip(&exact.values).map(|(&unfused, &exact)| error(unfused, exact));
        let baseline = errors.fold(expected_error, f64::max);
        assert!(baseline.is_finite(), "unfused attention gives no finite {name:?} to compare with");
        let floor = 100.0 * step(if dtype == DType::F64 { dtype } else { DType::F32 });
        // The oracle's own sums are in f64, so its errors are as large as those of an f64 kernel.
        let steps = if dtype == DType::F64 { 100.0 } else { 1.0 };
        Self { allowed: name.allowance() * baseline + steps * step(dtype) * exact.largest(), floor, name, exact }
    }

    /// Describes the worst element of `got`, if that is too far off.
    pub fn fault(&self, got: &Array) -> Option<String> {
        let Self { name, exact, allowed, floor } = self;
        if got.shape != exact.shape {
            return Some(format!("{name:?} has shape {:?}, not {:?}", got.shape, exact.shape));
        }
        let excess = |flat: &usize| {
            let expected = exact.values[*flat];
            error(got.values[*flat], expected) - allowed - if expected.abs() < *floor { *floor } else { 0.0 }
        };
        let faults: Vec<usize> = (0..got.values.len()).filter(|flat| excess(flat) > 0.0).collect();
        let worst = *faults.iter().max_by(|a, b| excess(a).total_cmp(&excess(b)))?;
        let (count, shape, got, exact) = (faults.len(), &got.shape, got.values[worst], exact.values[worst]);
        Some(format!(
            "{name:?} {shape:?} is off by more than {allowed:.2e} in {count} places from {} on; at {worst} it is {got}, not {exact}",
            faults[0]
        ))
    }
}

/// For known answers: each value is within two rounding steps of its own, so zeros are exact.
#[track_caller]
pub fn assert_rounds_to(got: &[f64], expected: impl IntoIterator<Item = f64>, dtype: DType) {
    let expected: Vec<f64> = expected.into_iter().collect();
    assert_eq!(got.len(), expected.len());
    for (flat, (&got, &expected)) in got.iter().zip(&expected).enumerate() {
        let allowed = if expected.is_finite() { 2.0 * step(dtype) * expected.abs() } else { 0.0 };
        assert!(error(got, expected) <= allowed, "element {flat} is {got}, not {expected}");
    }
}

/// As `assert_eq`, without printing the arrays.
#[track_caller]
pub fn assert_equal(got: &Array, expected: &Array) {
    assert_eq!(got.shape, expected.shape);
    if let Some(flat) = got.values.iter().zip(&expected.values).position(|(got, expected)| got != expected) {
        panic!("element {flat} of {:?} is {}, not {}", got.shape, got.values[flat], expected.values[flat]);
    }
}

/// The distance between two arrays, relative to the second.
pub fn relative_error(got: &Array, expected: &Array) -> f64 {
    assert_eq!(got.shape, expected.shape);
    let squares: f64 = got.values.iter().zip(&expected.values).map(|(got, expected)| (got - expected).powi(2)).sum();
    (squares / expected.values.iter().map(|value| value * value).sum::<f64>()).sqrt()
}
