//! Laying out a kernel's shared memory.
//!
//! Each kernel's plan has a function that allocates its tiles and barriers. The plan calls it for the size, and the
//! kernel for the places, so the two cannot disagree.

use super::{layout::TileLayout, view::Tile};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::generic_to_shared;

/// Equal pieces of shared memory that follow each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Region {
    offset: usize,
    /// In bytes.
    pub stride: usize,
    pub count: usize,
}

/// A region whose pieces are tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Buffers {
    pub layout: TileLayout,
    region: Region,
}

impl Buffers {
    /// Of one tile, or zero if there is none.
    pub fn bytes(self) -> usize {
        if self.region.count == 0 { 0 } else { self.layout.bytes() }
    }
}

/// Hands out shared memory in the order in which it is asked for.
#[derive(Debug, Default)]
pub struct Allocator {
    pub bytes: usize,
    alignment: usize,
}

impl Allocator {
    fn reserve(&mut self, bytes: usize, alignment: usize, count: usize) -> Region {
        let (offset, stride) = (self.bytes.next_multiple_of(alignment), bytes.next_multiple_of(alignment));
        if count > 0 {
            (self.bytes, self.alignment) = (offset + count * stride, self.alignment.max(alignment));
        }
        Region { offset, stride, count }
    }

    pub fn tiles(&mut self, layout: TileLayout, count: usize) -> Buffers {
        Buffers { layout, region: self.reserve(layout.bytes(), layout.alignment(), count) }
    }

    /// `count` pieces of so many 32-bit words. Two words hold an mbarrier.
    pub fn words(&mut self, words: usize, count: usize) -> Region {
        self.reserve(4 * words, 8, count)
    }

    /// `count` copies of all that `piece` allocates. What it returns is relative to the start of a copy.
    pub fn repeat<T>(&mut self, count: usize, piece: impl FnOnce(&mut Self) -> T) -> (Region, T) {
        let mut inner = Self::default();
        let layout = piece(&mut inner);
        (self.reserve(inner.bytes, inner.alignment.max(1), count), layout)
    }

    /// Makes room for `layout` to take the place of all that has been allocated, once that is no longer needed.
    pub fn overlay(&mut self, layout: TileLayout) {
        self.bytes = self.bytes.max(layout.bytes());
    }
}

/// A kernel's shared memory, or one piece of a region in it.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct SharedMemory {
    address: u32,
}

#[cube]
impl SharedMemory {
    /// It is one block to the compiler, which does not see inline PTX use it and would overlap separate ones.
    pub fn new(#[comptime] bytes: usize) -> SharedMemory {
        let arena = Shared::<[u32]>::new_aligned_slice(comptime!(bytes / 4), 1024usize);
        SharedMemory { address: generic_to_shared::<u32>(arena.as_ptr()) }
    }

    pub fn piece(&self, #[comptime] region: Region, index: u32) -> SharedMemory {
        let first = self.address + comptime!(region.offset as u32);
        SharedMemory { address: first + index * comptime!(region.stride as u32) }
    }

    /// The piece for iteration `iter` of a loop that uses them in rotation.
    pub fn stage(&self, #[comptime] region: Region, iter: u32) -> SharedMemory {
        self.piece(region, iter % comptime!(region.count.max(1) as u32))
    }

    pub fn tile(&self, #[comptime] buffers: Buffers, index: u32) -> Tile {
        Tile { address: self.piece(buffers.region, index).address, layout: buffers.layout, is_transposed: false }
    }

    /// As [`Self::stage`], for tiles.
    pub fn staged_tile(&self, #[comptime] buffers: Buffers, iter: u32) -> Tile {
        self.tile(buffers, iter % comptime!(buffers.region.count.max(1) as u32))
    }

    /// The address of a 32-bit word.
    pub fn word(&self, #[comptime] word: u32) -> u32 {
        self.address + comptime!(4 * word)
    }
}
