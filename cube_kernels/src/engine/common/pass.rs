//! One pass of a call, with what earlier calls have kept for it.

use crate::{
    block_mask::TableCache,
    geometry::{Job, Tiling},
    schedule::{BlockListsLaunch, ScheduleCache, Splitting, Work},
};

/// What an engine's forward and backward start from.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub job: Job<'a>,
    pub tables: &'a TableCache,
    /// `None` for a dense call.
    pub schedules: Option<&'a ScheduleCache>,
}

impl Pass<'_> {
    /// The work items of a kernel, and the tiles of columns that each visits.
    pub fn work(self, tiling: Tiling, splitting: Splitting) -> (Work, BlockListsLaunch) {
        let work = Work::new(self.job, self.schedules, tiling, splitting);
        let lists = self.tables.lists(self.job, &work);
        (work, lists)
    }
}
