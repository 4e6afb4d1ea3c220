//! Work items: what they are, their order, and how cubes take them.
//!
//! A dense call's items follow from its sizes. In a pack or a cache (varlen) only the device knows the lengths. A small
//! kernel reads them, does not trust them, and writes a *work list* with an entry for each tile, whose bounds are sure
//! to lie inside the tensors. No other kernel reads an offset or a length.

mod build;
mod cache;
mod counter;
mod item;
mod mask_bits;
mod offsets;
mod scan;
mod scheduler;
mod splitting;
mod steps;
mod work_list;

pub use cache::ScheduleCache;
pub use counter::{MERGES_PER_MULTIPROCESSOR, WorkCounter};
pub use item::{Slot, WorkItem, slot_count};
pub use mask_bits::{CLASS_BITS, EVALUATES, HIDES, KEEPS, MaskBits, MatrixBits, ROW_WORDS, SLOT_WORDS};
pub use scheduler::{Scheduler, TileCoord, Work, has_even_items};
pub use splitting::{Pace, Splitting, Workload};
pub use steps::{BlockLists, BlockListsLaunch, Step, Steps, has_list};
pub use work_list::{Schedule, WorkList};
