//! One pass of a call, with what earlier calls have kept for it.

use crate::{
    block_mask::TableCache,
    geometry::{Job, Tier, Tiling},
    schedule::{BlockLists, BlockListsLaunch, Pace, ScheduleCache, Splitting, Work, Workload},
};

/// What an engine's forward and backward start from.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub job: Job<'a>,
    /// `None` if the mask rule is to be evaluated in every step.
    pub tables: Option<&'a TableCache>,
    /// `None` for a dense call.
    pub schedules: Option<&'a ScheduleCache>,
    /// Whether its kernels can look a mask up as bits, which are laid out for the tensor cores' fragments.
    pub takes_bits: bool,
}

impl Pass<'_> {
    /// The work items of a kernel that runs at `pace`, and the tiles of columns that each visits.
    pub fn work(self, tiling: Tiling, pace: Pace) -> (Work, BlockListsLaunch) {
        let work = self.items(tiling, pace);
        let lists = self.lists(&work, tiling);
        (work, lists)
    }

    /// The same pass, for some of the sequences of a pack.
    pub fn of_tier(self, tier: Tier) -> Self {
        Self { job: Job { tier, ..self.job }, ..self }
    }

    /// For steps of `tiling`.
    pub fn lists(self, work: &Work, tiling: Tiling) -> BlockListsLaunch {
        self.tables.map_or_else(|| self.no_lists(), |tables| tables.lists(self.job, work, tiling, self.takes_bits))
    }

    /// For a kernel with so few steps that it evaluates the mask in each.
    pub fn no_lists(self) -> BlockListsLaunch {
        self.tables.map_or_else(|| BlockLists::absent(self.job.rule.keep.is_some()), |tables| tables.no_lists(self.job))
    }

    /// The work items alone.
    pub fn items(self, tiling: Tiling, pace: Pace) -> Work {
        let problem = self.job.problem;
        // The merge of splits would make a row's last bits depend on the lengths of the whole call.
        let is_split = tiling.is_split && !(problem.is_batch_invariant && tiling.packs_gqa());
        let splitting = if is_split { Workload::of(problem, tiling, pace).splitting() } else { Splitting::NONE };
        Work::new(self.job, self.schedules, tiling, splitting)
    }
}
