//! Which work is sent on to the device at once.

use std::{sync::LazyLock, thread::available_parallelism};

/// Whether any work may be. An attention pass then always is.
///
/// Burn and CubeCL each gather 32 tasks before they pass any on, and meanwhile the GPU may idle. But the three threads
/// involved spin, so on a host with too few cores for them each handover would cost a time slice.
pub fn may_hurry() -> bool {
    static HAS_CORES: LazyLock<bool> = LazyLock::new(|| available_parallelism().is_ok_and(|cores| cores.get() > 3));
    *HAS_CORES
}

/// Whether a product of so many `operations` and `bytes` is likely to keep a GPU busy for longer than it takes to hand it
/// over. A layer has many products, and small ones are better off in a batch.
pub fn is_worth_hurrying(operations: f64, bytes: f64) -> bool {
    // Either takes an H100 some 30 microseconds.
    may_hurry() && (operations > 1.5e10 || bytes > 1e8)
}
