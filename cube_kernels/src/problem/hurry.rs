//! Which work is sent on to the device at once.

use std::{sync::LazyLock, thread::available_parallelism};

/// Whether work of so many `operations` and `bytes` is likely to keep a GPU busy for longer than it takes to hand it over.
///
/// Burn and CubeCL each gather 32 tasks before they pass any on, and meanwhile the GPU may idle. Such work is sent on at
/// once; small work is better off in a batch. So is any work on a host with too few cores for the three threads involved:
/// they spin, so each handover would cost a time slice.
pub fn is_worth_hurrying(operations: f64, bytes: f64) -> bool {
    static HAS_CORES: LazyLock<bool> = LazyLock::new(|| available_parallelism().is_ok_and(|cores| cores.get() > 3));
    // Either takes an H100 some 30 microseconds.
    *HAS_CORES && (operations > 1.5e10 || bytes > 1e8)
}
