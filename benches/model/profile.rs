//! Where the device's time goes in one step.

use crate::Outcome;
use cubecl::{
    logging::{LaunchObservation, LaunchObserver, TimingRequest},
    profile::TimingMethod,
};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

/// The launches and the time of each kernel.
#[derive(Default)]
struct Totals(Mutex<BTreeMap<&'static str, (usize, Duration)>>);

impl LaunchObserver for Totals {
    fn launched(&self, _: &'static str) {}

    fn timing(&self) -> TimingRequest {
        TimingRequest::Resolved
    }

    fn timed(&self, kernel: &'static str, duration: Duration, _: TimingMethod) {
        let name = kernel.split('<').next().and_then(|path| path.rsplit("::").next()).unwrap_or(kernel);
        let mut totals = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (launches, time) = totals.entry(name).or_default();
        (*launches, *time) = (*launches + 1, *time + duration);
    }
}

/// Runs a `step`, with each launch timed alone, and prints its kernels to standard error.
pub fn print(case: &str, step: impl FnOnce() -> Outcome<()>) -> Outcome<()> {
    let totals = Arc::new(Totals::default());
    let observation = LaunchObservation::new(totals.clone());
    step()?;
    drop(observation);
    let mut rows: Vec<_> = totals.0.lock().unwrap_or_else(PoisonError::into_inner).clone().into_iter().collect();
    rows.sort_by_key(|&(_, (_, time))| std::cmp::Reverse(time));
    for (kernel, (launches, time)) in rows {
        eprintln!("{case}: {kernel}, {launches} launches, {:.2} ms", time.as_secs_f64() * 1e3);
    }
    Ok(())
}
