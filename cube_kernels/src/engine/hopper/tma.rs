//! Loading tiles through TMA, and keeping what lies outside a sequence out of them.

use super::{tiles::PANEL, warpgroups::GROUP_BARRIER};
use crate::{
    geometry::{RowRange, Segment},
    launch::{DeviceTensor, relayed},
    tile::{Tile, TileLayout, ptx},
};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

/// A tensor of 16-bit values whose box is one panel.
#[derive(CubeType, CubeLaunch)]
pub struct TmaTensor {
    map: TensorMap<u16, Tiled>,
}

/// Describes a tensor of aligned octets to TMA, with a box of one panel of `rows` rows.
pub fn panel_map(tensor: &DeviceTensor, rows: usize) -> TensorMapArg<Tiled> {
    let mut strides = tensor.strides.clone();
    // Any stride will do for an axis of one, but TMA still wants it aligned.
    (0..3).filter(|&axis| tensor.shape[axis] == 1).for_each(|axis| strides[axis] = tensor.shape[3]);
    // SAFETY: these are the tensor's own shape and, wherever they matter, its own strides.
    let described =
        unsafe { TensorArg::from_raw_parts(tensor.handle.clone(), strides.into(), tensor.shape.clone().into()) };
    let mut map =
        TensorMapArg::<Tiled>::new(TiledArgs { tile_size: [1, 1, rows, PANEL].into() }, described, tensor.dtype)
            .with_swizzle(TensorMapSwizzle::B128)
            .with_prefetch(TensorMapPrefetch::B128);
    // The kernel never reads the argument's own shape, which CubeCL's launch would upload for each new value.
    // SAFETY: the tensor has at least one element.
    map.tensor = unsafe { TensorArg::from_raw_parts(relayed(tensor.handle.clone()), [1].into(), [1].into()) };
    map
}

impl TmaTensor {
    /// For tiles of `rows` rows of a `readable` tensor.
    pub fn bind(tensor: &DeviceTensor, rows: usize) -> TmaTensorLaunch {
        TmaTensorLaunch { map: panel_map(tensor, rows) }
    }
}

#[cube]
impl TmaTensor {
    /// Starts to load a tile, counting its bytes on `barrier`.
    pub fn load(&self, to: Tile, rows: RowRange, barrier: u32) {
        let map = tensor_map_address(&self.map);
        #[unroll]
        for panel in 0..comptime!(to.layout.lines()) {
            let (address, channel) = (to.at(0usize, comptime!(panel * PANEL)), comptime!((panel * PANEL) as i32));
            ptx::tma_load(address, map, channel, rows.origin + rows.first, rows.head, rows.batch, barrier);
        }
    }

    pub fn prefetch_map(&self) {
        ptx::prefetch_map(tensor_map_address(&self.map));
    }

    /// For a tile whose buffer is not free yet.
    pub fn prefetch(&self, rows: RowRange, #[comptime] layout: TileLayout) {
        let map = tensor_map_address(&self.map);
        #[unroll]
        for panel in 0..comptime!(layout.lines()) {
            ptx::tma_prefetch(map, comptime!((panel * PANEL) as i32), rows.row(0i32), rows.head, rows.batch);
        }
    }
}

/// The key from which a tile of `keys` keys is loaded, given its first key.
///
/// Memory past a sequence's `end` may hold NaN, which a weight of zero does not cancel, and TMA pads
/// only outside the tensor. So the last tile is moved back until it ends with the sequence, and the
/// keys that it thereby repeats are masked. In a pack that would reach another sequence, so there
/// tiles stay where they are, and [their foreign rows are cleared](clear_foreign_rows).
#[cube]
pub fn key_window(segment: Segment, first: i32, end: i32, #[comptime] keys: usize) -> i32 {
    if comptime!(segment.source.is_varlen()) { first } else { min(first, max(end, first) - comptime!(keys as i32)) }
}

/// Clears the rows of a loaded tile that lie outside their sequence. Each warpgroup does all of it, and so waits for no
/// other. It must call [`finish_clearing`] before it reads the tile.
#[cube]
pub fn clear_foreign_rows(tile: Tile, rows: RowRange) {
    let (unit, layout) = (UNIT_POS_X % 128, comptime!(tile.layout));
    for row in range_stepped(unit / 8, comptime!(layout.rows as u32), 16u32) {
        let own = tile.down(row, 1usize).across(unit % 8, comptime!(layout.format.chunk()));
        #[unroll]
        for panel in 0..comptime!(layout.lines()) {
            ptx::clear_shared_if(!rows.has(row as i32), own.at(0usize, comptime!(panel * PANEL)), 4usize);
        }
    }
}

/// Makes the zeros of all the warpgroup's units visible to its products.
#[cube]
pub fn finish_clearing(group: u32) {
    ptx::fence_async();
    ptx::warpgroup_sync(GROUP_BARRIER + group);
}
