//! The queue of tiles that the cubes share.
//!
//! Heads are taken in sections whose streamed tensors fit the L2 cache together. Within a section
//! the tiles that a causal mask makes longest come first, so that the queue ends on short ones.

use super::{lanes::lane, ptx};
use crate::{
    DeviceTensor,
    launch::{Binding, Buffer, Launcher, Spec},
};
use cubecl::{ir::UIntKind, prelude::*};

/// About half of an H100's L2 cache, which keeps a copy of shared data in each of its halves.
const SECTION_BYTES: usize = 24 << 20;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Queue {
    /// Counts the items taken beyond each cube's first. Zero at launch.
    counter: Buffer,
    pub items: u32,
    tiles: u32,
    heads: u32,
    section_heads: u32,
    /// The first section takes the remainder: a short last one would leave cubes idle.
    first_section_heads: u32,
}

/// One tile of one head.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Item {
    pub batch: i32,
    pub head: i32,
    pub tile: i32,
}

/// The host side of a [`Queue`].
pub(super) struct Work {
    pub batch: usize,
    pub heads: usize,
    pub tiles: usize,
    /// What the tiles of one head all stream through.
    pub bytes_per_head: usize,
}

impl Work {
    fn items(&self) -> usize {
        self.batch * self.heads * self.tiles
    }

    pub fn counter(launcher: &Launcher<'_>) -> DeviceTensor {
        DeviceTensor::empty(launcher.client, &[1], ElemType::UInt(UIntKind::U32))
    }

    /// Whether any cube takes a second item, and so reads the counter.
    pub fn needs_counter(&self, launcher: &Launcher<'_>) -> bool {
        self.items() > launcher.hardware.multiprocessors
    }

    pub fn spec(&self, launcher: &Launcher<'_>, name: &'static str, groups: usize) -> Spec {
        Spec { name, units: 128 * (groups + 1), cubes: self.items().min(launcher.hardware.multiprocessors) }
    }

    pub fn queue(&self, counter: &DeviceTensor) -> QueueLaunch {
        let all_heads = self.batch * self.heads;
        let section = (SECTION_BYTES / self.bytes_per_head).clamp(1, all_heads);
        let first_section = (all_heads - 1) % section + 1;
        let [items, tiles, heads, section, first_section] =
            [self.items(), self.tiles, self.heads, section, first_section]
                .map(|count| u32::try_from(count).expect("there are fewer tiles than rows, which fit in memory"));
        QueueLaunch::new(Binding::write(counter), items, tiles, heads, section, first_section)
    }
}

#[cube]
impl Queue {
    /// For the loading warp, the number of its cube's next item: `items` or more if there is none.
    pub fn take(&self) -> u32 {
        let mut item = self.items;
        if self.items > CUBE_COUNT_X && lane() == 0 {
            item = CUBE_COUNT_X + ptx::count_up(ptx::address_of(&self.counter));
        }
        ptx::uniform(item)
    }

    pub fn item(&self, number: u32, #[comptime] last_tile_first: bool) -> Item {
        let first_items = self.first_section_heads * self.tiles;
        let in_first = number < first_items;
        let heads = select(in_first, self.first_section_heads, self.section_heads);
        let rest = select(in_first, number, number - first_items);
        let line = rest / heads;
        let section = line / self.tiles;
        let rank = line - section * self.tiles;
        let head = select(in_first, 0u32, self.first_section_heads) + section * heads + (rest - line * heads);
        let tile = if last_tile_first { self.tiles - 1 - rank } else { rank };
        Item { batch: (head / self.heads) as i32, head: (head % self.heads) as i32, tile: tile as i32 }
    }
}
