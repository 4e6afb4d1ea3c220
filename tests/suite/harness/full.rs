//! A device that is out of memory.

use super::{Target, client};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicBool, Ordering},
};

/// The CPU runtime's pools take zeroed memory that is aligned for vectors, in pieces that are larger than this.
const SMALLEST_POOL: usize = 1 << 20;

/// The system's allocator, which can be told that there is no room for another pool.
struct Host {
    is_full: AtomicBool,
}

#[global_allocator]
static HOST: Host = Host { is_full: AtomicBool::new(false) };

// SAFETY: every call goes to the system's allocator as it came, or fails as an allocation may.
unsafe impl GlobalAlloc for Host {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= SMALLEST_POOL && layout.align() > 16 && self.is_full.load(Ordering::Relaxed) {
            return std::ptr::null_mut();
        }
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Runs `work` while every allocation on the device fails. On a GPU that takes all its memory from other processes too.
pub fn while_full<T>(target: &Target, work: impl FnOnce() -> T) -> T {
    let client = client(target);
    target.device.sync().unwrap();
    HOST.is_full.store(!target.is_gpu, Ordering::Relaxed);
    let mut held = Vec::new();
    for bytes in (0..=30).rev().map(|power| 1usize << power).filter(|&bytes| bytes >= 4) {
        held.extend(std::iter::repeat_with(|| client.empty(bytes)).take_while(|handle| client.check([handle]).is_ok()));
    }
    let result = work();
    target.device.sync().unwrap();
    HOST.is_full.store(false, Ordering::Relaxed);
    drop(held);
    target.device.memory_cleanup();
    result
}
