//! Timing our side of a shape. `shapes.py` times the peers in the same way.

use super::{call::Call, shape::Shape};
use crate::timing::{median, sync};
use burn::tensor::{Device, capture};
use std::time::{Duration, Instant};

const BATCHES: usize = 5;
const MOST_CALLS: usize = 10;
/// A batch of long calls has only as many as fit in this time.
const BATCH_MS: f64 = 8.0;
const REST: Duration = Duration::from_millis(10);
/// A forward pass that is shorter than this is also timed in a graph, with its backward pass.
const SHORT_MS: f64 = 0.5;

fn batch_ms<P, R>(device: &Device, calls: usize, prepare: impl Fn() -> P, call: impl FnMut(P) -> R) -> f64 {
    let prepared: Vec<P> = (0..calls).map(|_| prepare()).collect();
    sync(device);
    let start = Instant::now();
    // Fusion skips work whose results are dropped, so they are held until the end.
    let _results: Vec<R> = prepared.into_iter().map(call).collect();
    sync(device);
    start.elapsed().as_secs_f64() * 1e3 / calls as f64
}

fn eager_ms<P, R>(device: &Device, prepare: impl Fn() -> P, mut call: impl FnMut(P) -> R) -> f64 {
    let [_, second] = [(); 2].map(|()| batch_ms(device, 1, &prepare, &mut call));
    let calls = ((BATCH_MS / second) as usize).clamp(2, MOST_CALLS);
    std::thread::sleep(REST);
    median((0..BATCHES).map(|_| batch_ms(device, calls, &prepare, &mut call)).collect())
}

pub fn graph_ms<R>(device: &Device, call: impl Fn() -> R) -> f64 {
    let mut graph = capture(device, || (0..MOST_CALLS).map(|_| call()).collect::<Vec<_>>());
    assert!(graph.is_hardware(), "the calls could not be recorded");
    // SAFETY: the call outlives the graph, and nothing else touches its tensors.
    eager_ms(device, || (), |()| _ = unsafe { graph.replay() }) / MOST_CALLS as f64
}

/// The milliseconds of each pass, by its name. Those in a graph have `-graph` after theirs.
pub fn measure(shape: &Shape, call: &dyn Call, device: &Device) -> Vec<(&'static str, f64)> {
    let is_trained = shape.passes().len() > 1;
    let mut times = vec![("fwd", eager_ms(device, || (), |()| call.forward()))];
    times.extend(is_trained.then(|| ("bwd", eager_ms(device, || call.loss(), |loss| loss.backward()))));
    if times[0].1 < SHORT_MS {
        let forward = graph_ms(device, || call.forward());
        times.push(("fwd-graph", forward));
        // A backward pass uses up its forward pass, so they are recorded together.
        times.extend(is_trained.then(|| ("bwd-graph", graph_ms(device, || call.loss().backward()) - forward)));
    }
    times
}
