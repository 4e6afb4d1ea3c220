//! The tiles of a varlen call, as its kernels read them.

use super::item::WorkItem;
use crate::{
    geometry::KernelParams,
    launch::{Binding, Buffer, Built, DeviceTensor},
    tile::ptx,
};
use cubecl::prelude::*;

/// The words of one entry.
pub(super) const WORDS: usize = 9;

/// The host side of a [`WorkList`].
#[derive(Debug, Clone)]
pub struct Schedule {
    /// The number of entries, and then the entries.
    pub entries: DeviceTensor,
    /// The number of partial results, and then the entry of each.
    pub partials: DeviceTensor,
    /// Room for the partial results of a decode kernel, which spares each launch an allocation.
    pub workspace: Option<DeviceTensor>,
    /// How many entries to launch cubes for. Where there are more, a cube takes several.
    pub likely_entries: usize,
    /// Whether later calls will get it too. If not, nothing that is built from it is worth keeping.
    pub is_kept: bool,
}

impl Built for Schedule {
    fn tensors(&self) -> impl Iterator<Item = &DeviceTensor> {
        [&self.entries, &self.partials].into_iter()
    }
}

impl Schedule {
    /// The number of splits of each tile.
    pub(super) fn read_splits(&self, client: &Client) -> Vec<usize> {
        let bytes = client.read_one(self.entries.handle.clone()).expect("the schedule was written");
        let words = i32::from_bytes(&bytes);
        let entries = words[1..].chunks(WORDS).take(words[0] as usize);
        entries.filter_map(|entry| if let [.., 0, splits, _] = *entry { Some(splits as usize) } else { None }).collect()
    }

    pub fn most_entries(&self) -> usize {
        self.entries.len() / WORDS
    }
}

/// Each entry is a [`WorkItem`] without its head, and serves every head. Absent in a dense call.
#[derive(CubeType, CubeLaunch)]
pub struct WorkList {
    pub words: Buffer,
}

impl WorkList {
    pub fn bind(schedule: Option<&Schedule>) -> WorkListLaunch {
        WorkListLaunch { words: schedule.map_or_else(Binding::absent, |schedule| Binding::read(&schedule.entries)) }
    }
}

#[cube]
fn decode(params: &KernelParams, words: &Sequence<i32>, entry: u32, head: i32) -> WorkItem {
    let segment = params.varlen(words[0usize], (words[1usize], words[2usize]), (words[3usize], words[4usize]));
    let (tile, split, splits, partial) = (words[5usize], words[6usize], words[7usize], words[8usize]);
    WorkItem { segment, head, tile, split, splits, partial, entry }
}

#[cube]
fn first_word(entry: u32) -> usize {
    1 + entry as usize * WORDS
}

#[cube]
impl WorkList {
    pub fn entries(&self) -> u32 {
        self.words.load::<u32>(0usize)
    }

    pub fn item(&self, params: &KernelParams, entry: u32, head: i32) -> WorkItem {
        let mut words = Sequence::<i32>::new();
        #[unroll]
        for word in 0..WORDS {
            words.push(self.words.load::<i32>(first_word(entry) + word));
        }
        decode(params, &words, entry, head)
    }

    /// The count of entries, and the item if there is such an entry. For a whole warp, whose lanes each load a word, so
    /// that it waits for memory once. `entry` must be below [`Schedule::most_entries`]. An early kernel may ask before its wait.
    pub fn entries_and_item(&self, params: &KernelParams, entry: u32, head: i32) -> (u32, WorkItem) {
        let lane = UNIT_POS_X as usize % 32;
        let word = select(lane < WORDS, first_word(entry) + lane, 0usize);
        let own = ptx::load_published(ptx::address_of(&self.words) + word as u64 * 4);
        let mut words = Sequence::<i32>::new();
        #[unroll]
        for word in 0..comptime!(WORDS as u32 + 1) {
            words.push(plane_broadcast(own, word));
        }
        (words[WORDS] as u32, decode(params, &words, entry, head))
    }

    pub(super) fn store(&self, item: WorkItem) {
        let (first, segment) = (first_word(item.entry), item.segment);
        self.words.store::<i32>(first, segment.number);
        self.words.store::<i32>(first + 1, segment.first_query);
        self.words.store::<i32>(first + 2, segment.queries);
        self.words.store::<i32>(first + 3, segment.first_key);
        self.words.store::<i32>(first + 4, segment.keys);
        self.words.store::<i32>(first + 5, item.tile);
        self.words.store::<i32>(first + 6, item.split);
        self.words.store::<i32>(first + 7, item.splits);
        self.words.store::<i32>(first + 8, item.partial);
    }
}
