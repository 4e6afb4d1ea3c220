//! The tiles of a call, as its kernels read them.

use super::Fold;
use crate::{
    DeviceTensor, Problem,
    algorithm::{Segment, Task},
    launch::{Binding, Buffer, Built},
};
use cubecl::prelude::*;

/// The words of one entry.
pub(super) const WORDS: usize = 9;

/// How sequences are cut into entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Cut {
    /// Each tile of a head's rows is an entry.
    Packed { rows: usize, transposed: bool },
    /// A tile's keys may be split among several entries.
    Cached(Fold),
}

impl Cut {
    /// The most tiles that any offsets can make. The tokens on either side of the sequences count as two more.
    pub(super) fn most_tiles(self, problem: &Problem) -> usize {
        let tokens = if matches!(self, Self::Packed { transposed: true, .. }) { problem.keys } else { problem.queries };
        let ends = (problem.sequences() + 2).min(tokens);
        match self {
            Self::Packed { rows, .. } => tokens / rows + ends,
            Self::Cached(fold) => {
                (tokens / fold.queries + ends) * (problem.heads / problem.key_heads) / fold.slots + ends
            }
        }
    }
}

/// Memory that stays with a schedule, for the launches that use it. It spares each of them an allocation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Workspace {
    /// The first words, which are zero between launches.
    pub counters: usize,
    /// Those words and the rest, which may hold anything.
    pub words: usize,
}

impl Workspace {
    pub const NONE: Self = Self { counters: 0, words: 0 };
}

/// The host side of a [`Schedule`].
#[derive(Debug, Clone)]
pub(crate) struct Scheduled {
    /// The number of entries, and then the entries.
    pub(super) entries: DeviceTensor,
    /// The number of entries that share their tile with others, and then which they are.
    pub(super) shared: DeviceTensor,
    pub(super) workspace: Option<DeviceTensor>,
    /// How many entries to launch cubes for. Where there are more, cubes take several in turn.
    pub likely_entries: usize,
}

impl Built for Scheduled {
    fn tensors(&self) -> impl Iterator<Item = &DeviceTensor> {
        [&self.entries, &self.shared].into_iter().chain(&self.workspace)
    }
}

impl Scheduled {
    /// The number of parts of each tile.
    pub(super) fn read_parts(&self, client: &Client) -> Vec<usize> {
        let bytes = client.read_one(self.entries.handle.clone()).expect("the schedule was written");
        let words = i32::from_bytes(&bytes);
        let entries = words[1..].chunks(WORDS).take(words[0] as usize);
        entries.filter_map(|entry| if let [.., 0, parts, _] = *entry { Some(parts as usize) } else { None }).collect()
    }

    pub fn most_entries(&self) -> usize {
        self.entries.len() / WORDS
    }

    /// For a launch that leaves the counters at zero.
    pub fn workspace(&self) -> Binding {
        Binding::restored(self.workspace.as_ref().expect("a workspace was asked for"))
    }
}

/// Absent in a dense call.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct Schedule {
    pub(super) words: Buffer,
}

impl Schedule {
    pub fn bind(scheduled: Option<&Scheduled>) -> ScheduleLaunch {
        ScheduleLaunch::new(scheduled.map_or_else(Binding::absent, |scheduled| Binding::read(&scheduled.entries)))
    }
}

/// One tile of one sequence, for every head.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Entry {
    pub segment: Segment,
    pub tile: i32,
    /// It has this one of `parts` equal shares of the tile's steps.
    pub part: i32,
    pub parts: i32,
    /// Its number among the entries that share their tile with others.
    pub share: i32,
}

#[cube]
impl Entry {
    fn of(task: &Task, words: &Sequence<i32>) -> Entry {
        let (queries, keys) = ((words[1usize], words[2usize]), (words[3usize], words[4usize]));
        Entry {
            segment: Segment::packed(task, words[0usize], queries, keys),
            tile: words[5usize],
            part: words[6usize],
            parts: words[7usize],
            share: words[8usize],
        }
    }
}

#[cube]
fn first_word(entry: u32) -> usize {
    1 + entry as usize * WORDS
}

#[cube]
impl Schedule {
    pub fn is_bound(&self) -> comptime_type!(bool) {
        self.words.is_bound()
    }

    pub fn entries(&self) -> u32 {
        self.words.load::<u32>(0usize)
    }

    pub fn entry(&self, task: &Task, number: u32) -> Entry {
        let mut words = Sequence::<i32>::new();
        #[unroll]
        for word in 0..WORDS {
            words.push(self.words.load::<i32>(first_word(number) + word));
        }
        Entry::of(task, &words)
    }

    /// The count of entries, and the entry if there is one. For a whole warp, whose lanes each load a word, so
    /// that it waits for memory once. `number` must be below [`Scheduled::most_entries`].
    pub fn entries_and_entry(&self, task: &Task, number: u32) -> (u32, Entry) {
        let lane = UNIT_POS_X as usize % 32;
        let own = self.words.load::<i32>(select(lane < WORDS, first_word(number) + lane, 0usize));
        let mut words = Sequence::<i32>::new();
        #[unroll]
        for word in 0..comptime!(WORDS as u32 + 1) {
            words.push(plane_broadcast(own, word));
        }
        (words[WORDS] as u32, Entry::of(task, &words))
    }

    pub(super) fn store(&self, number: i32, entry: Entry) {
        let (first, segment) = (first_word(number as u32), entry.segment);
        self.words.store::<i32>(first, segment.number);
        self.words.store::<i32>(first + 1, segment.first_query);
        self.words.store::<i32>(first + 2, segment.queries);
        self.words.store::<i32>(first + 3, segment.first_key);
        self.words.store::<i32>(first + 4, segment.keys);
        self.words.store::<i32>(first + 5, entry.tile);
        self.words.store::<i32>(first + 6, entry.part);
        self.words.store::<i32>(first + 7, entry.parts);
        self.words.store::<i32>(first + 8, entry.share);
    }
}
