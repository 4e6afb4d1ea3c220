//! Loading tiles through TMA, and keeping what lies outside a sequence out of them.

use super::{tiles::PANEL, warpgroups::GROUP_BARRIER};
use crate::{
    engine::tensor_core::{BiasMatrices, lane, readable_bias},
    geometry::{Job, KernelParams, Pages, RowRange},
    launch::{DeviceTensor, relayed},
    problem::Problem,
    tile::{Format, OCTET, Tile, TileLayout, ptx},
};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

/// A tensor of 16-bit values whose box is one panel. Eight-bit values go in pairs.
#[derive(CubeType, CubeLaunch)]
pub struct TmaTensor {
    map: TensorMap<u16, Tiled>,
    #[cube(comptime)]
    delivery: ptx::Delivery,
}

/// Describes a tensor with aligned rows to TMA, with a box of one panel of `rows` rows.
pub fn panel_map(tensor: &DeviceTensor, rows: usize) -> TensorMapArg<Tiled> {
    let mut strides = tensor.strides.clone();
    // Any stride will do for an axis of one, but TMA still wants it aligned.
    (0..3)
        .filter(|&axis| tensor.shape[axis] == 1)
        .for_each(|axis| strides[axis] = tensor.shape[3].next_multiple_of(OCTET));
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
        TmaTensorLaunch { map: panel_map(tensor, rows), delivery: ptx::Delivery::Plain }
    }

    /// As [`Self::bind`], for tiles that both cubes of a cluster load at the same place. Each loads half the rows for both.
    pub fn bind_multicast(tensor: &DeviceTensor, rows: usize) -> TmaTensorLaunch {
        TmaTensorLaunch { map: panel_map(tensor, rows / 2), delivery: ptx::Delivery::Multicast }
    }

    /// As [`Self::bind`], for keys or values, whose pages may be smaller than a tile.
    pub fn bind_keys(problem: &Problem, tensor: &DeviceTensor, rows: usize) -> TmaTensorLaunch {
        Self::bind(tensor, if problem.is_paged { rows.min(tensor.shape[2]) } else { rows })
    }

    /// As [`Self::bind_keys`], for keys that may be streamed.
    pub fn bind_streamed(problem: &Problem, tensor: &DeviceTensor, rows: usize, is_streamed: bool) -> TmaTensorLaunch {
        let delivery = if is_streamed { ptx::Delivery::Streamed } else { ptx::Delivery::Plain };
        TmaTensorLaunch { delivery, ..Self::bind_keys(problem, tensor, rows) }
    }
}

#[cube]
impl TmaTensor {
    /// Starts to load a tile, counting its bytes on `barrier`.
    pub fn load(&self, to: Tile, rows: RowRange, barrier: u32) {
        self.load_from(to, rows, 0i32, barrier);
    }

    /// As [`Self::load`], from channel `first` on, which must start an octet.
    pub fn load_from(&self, to: Tile, rows: RowRange, first: i32, barrier: u32) {
        let (map, is_multicast) = (tensor_map_address(&self.map), comptime!(self.delivery == ptx::Delivery::Multicast));
        let skipped = if is_multicast { CUBE_POS_X % 2 * comptime!(to.layout.rows as u32 / 2) } else { 0u32.runtime() };
        let (own, row) = (to.down(skipped, 1usize), rows.row(skipped as i32));
        #[unroll]
        for panel in 0..comptime!(to.layout.lines()) {
            let (address, channel) =
                (own.at(0usize, comptime!(panel * to.layout.format.line())), first + comptime!((panel * PANEL) as i32));
            ptx::tma_load(address, map, channel, row, rows.head, rows.batch, barrier, self.delivery);
        }
    }

    /// As [`Self::load_from`], for a tile of keys or values that lies in several `pieces` of pages.
    pub fn load_pieces(&self, to: Tile, head: i32, pieces: Pieces, channel: i32, barrier: u32) {
        let mut piece = 0u32;
        while piece < comptime!(to.layout.rows as u32) >> pieces.bits {
            let (batch, first) = (ptx::shuffle::<i32>(pieces.page, piece), ptx::shuffle::<i32>(pieces.row, piece));
            let rows = RowRange::plain(batch, head, first, 0i32);
            self.load_from(to.down(piece << pieces.bits, 1usize), rows, channel, barrier);
            // Unrolled, this would crowd the consumers' mainloop out of the instruction cache.
            piece = ptx::uniform(piece + 1);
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

/// A [`Side`], for TMA.
#[derive(CubeType, CubeLaunch)]
pub struct TmaSide {
    pub qk: TmaTensor,
    pub vo: TmaTensor,
}

/// A bias that is loaded as tiles.
#[derive(CubeType, CubeLaunch)]
pub struct TmaBias {
    tensor: TmaTensor,
    matrices: BiasMatrices,
}

impl TmaBias {
    /// For tiles of so many `queries`. Absent without a `format`.
    pub fn bind(job: Job<'_>, format: Option<Format>, queries: usize) -> ComptimeOptionArgs<Self> {
        let bias = format.map(|format| readable_bias(job, format));
        bias.map(|bias| TmaBiasLaunch { tensor: TmaTensor::bind(&bias, queries), matrices: BiasMatrices::bind(&bias) })
            .into()
    }
}

#[cube]
impl TmaBias {
    /// As [`TmaTensor::load`], from key `first` on.
    pub fn load(&self, to: Tile, queries: RowRange, first: i32, barrier: u32) {
        self.tensor.load_from(to, self.matrices.rows(queries), first, barrier);
    }
}

/// Where the pieces of a tile of keys lie in a paged cache. A piece is a page or a whole tile, whichever is smaller.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Pieces {
    /// A piece has two to this power rows.
    bits: u32,
    /// Of the piece that has this lane's number.
    page: i32,
    row: i32,
}

#[cube]
impl Pieces {
    /// For a whole warp, whose lanes read the block table together. Keys before the first lie outside every page, and so
    /// does a piece whose last key no query sees. Both arrive as zeros.
    pub fn locate(pages: &Pages, keys: RowRange, #[comptime] count: usize) -> Pieces {
        let bits = min(pages.bits, comptime!(count.ilog2()));
        let (rows, offset) =
            ((1u32 << bits) as i32, min(lane() << bits, comptime!(count as u32) - (1u32 << bits)) as i32);
        let (page, row) = pages.locate(max(keys.batch, 0i32), max(keys.first, 0i32) + offset);
        let own = select(pages.is_seen(keys, offset + rows - 1), row, -rows);
        Pieces { bits, page, row: select(keys.first < 0, keys.first, own) }
    }
}

/// The key from which a tile of `keys` keys is loaded, given its first key.
///
/// Memory past a key limit, which is then the `end`, may hold NaN, which a weight of zero does not cancel, and TMA pads
/// only outside the tensor. So the last tile is moved back until it ends with the sequence, and the
/// keys that it thereby repeats are masked. In a pack that would reach another sequence, so there, and
/// where keys must be aligned, tiles stay where they are, and [their foreign rows are cleared](clear_foreign_rows).
#[cube]
pub fn key_window(params: &KernelParams, first: i32, end: i32, #[comptime] keys: usize) -> i32 {
    let has_limit = params.rule.has_key_limit();
    if comptime!(params.source.is_varlen() || params.aligns_keys || !has_limit) {
        first
    } else {
        min(first, max(end, first) - comptime!(keys as i32))
    }
}

/// Clears the rows of a loaded tile that lie outside their sequence. Each warpgroup does all of it, and so waits for no
/// other. It must call [`finish_clearing`] before it reads the tile.
#[cube]
pub fn clear_foreign_rows(tile: Tile, rows: RowRange) {
    clear_rows(tile, rows, comptime!(tile.layout.rows), 128u32);
}

/// As [`clear_foreign_rows`], for the first `count` rows of a tile, by so many neighbouring `units`.
#[cube]
pub fn clear_rows(tile: Tile, rows: RowRange, #[comptime] count: usize, #[comptime] units: u32) {
    let (unit, layout) = (UNIT_POS_X % units, comptime!(tile.layout));
    for row in range_stepped(unit / 8, comptime!(count as u32), comptime!(units / 8)) {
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
