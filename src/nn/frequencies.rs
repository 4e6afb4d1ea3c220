//! The frequencies of a module's rotary positions.

/// The radians by which each pair of `size` channels turns for each position: those `given`, or else powers of `theta`.
#[track_caller]
pub(super) fn frequencies(size: usize, theta: f64, given: Option<&[f64]>) -> Vec<f64> {
    let plain = || (0..size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / size as f64)).collect();
    let frequencies: Vec<f64> = given.map_or_else(plain, Vec::from);
    assert!(
        frequencies.len() == size / 2 && frequencies.iter().all(|frequency| frequency.is_finite()),
        "the rotary frequencies are {frequencies:?}; pass {} finite ones, or a positive `rope_theta`",
        size / 2
    );
    frequencies
}
