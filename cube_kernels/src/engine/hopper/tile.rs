//! Loading tiles of q, k, v and the incoming gradient through TMA.

use crate::{
    DeviceTensor,
    algorithm::{Run, Segment},
    engine::tensor_core::ptx::{self, PANEL, ROW_BYTES},
    launch::relayed,
};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

/// The first of the hardware barriers at which a warpgroup meets by itself. The baton has those before it.
const GROUP_BARRIERS: u32 = 4;

/// A tensor of 16-bit values whose box is one panel.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Source {
    map: TensorMap<u16, Tiled>,
}

/// Describes a tensor of aligned octets to TMA, with a box of one panel of `rows` rows.
pub(super) fn panel_map(tensor: &DeviceTensor, rows: usize) -> TensorMapArg<Tiled> {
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

impl Source {
    /// For tiles of `rows` rows of a `readable` tensor.
    pub fn bind(tensor: &DeviceTensor, rows: usize) -> SourceLaunch {
        SourceLaunch::new(panel_map(tensor, rows))
    }
}

#[cube]
impl Source {
    /// Starts to load a tile of `size`, as rows and channels, counting its bytes on `barrier`.
    pub fn load(&self, to: u32, rows: Run, #[comptime] size: (usize, usize), barrier: u32) {
        let map = tensor_map_address(&self.map);
        #[unroll]
        for panel in 0..comptime!(size.1 / PANEL) {
            ptx::tensor_load(
                to + comptime!((panel * size.0 * ROW_BYTES) as u32),
                map,
                comptime!((panel * PANEL) as i32),
                rows.origin + rows.first,
                rows.head,
                rows.batch,
                barrier,
            );
        }
    }

    pub fn prefetch_map(&self) {
        ptx::prefetch_map(tensor_map_address(&self.map));
    }

    /// For a tile of `channels` whose buffer is not free yet.
    pub fn prefetch(&self, rows: Run, #[comptime] channels: usize) {
        let map = tensor_map_address(&self.map);
        #[unroll]
        for panel in 0..comptime!(channels / PANEL) {
            ptx::tensor_prefetch(map, comptime!((panel * PANEL) as i32), rows.row(0i32), rows.head, rows.batch);
        }
    }
}

/// The key from which a tile of `keys` keys is loaded, given its first key.
///
/// Memory past a sequence's `end` may hold NaN, which a weight of zero does not cancel, and TMA pads
/// only outside the tensor. So the last tile is moved back until it ends with the sequence, and the
/// keys that it thereby repeats are masked. In a pack that would reach another sequence, so there
/// tiles stay where they are, and get a [`scrub`].
#[cube]
pub(super) fn key_window(segment: Segment, first: i32, end: i32, #[comptime] keys: usize) -> i32 {
    if comptime!(segment.is_packed) { first } else { min(first, max(end, first) - comptime!(keys as i32)) }
}

/// Clears the rows of a loaded tile that lie outside their sequence. Each warpgroup does all of it, and so
/// waits for no other. It must call [`end_scrubbing`] before it reads the tile.
#[cube]
pub(super) fn scrub(tile: u32, rows: Run, #[comptime] size: (usize, usize)) {
    let unit = UNIT_POS_X % 128;
    for row in range_stepped(unit / 8, comptime!(size.0 as u32), 16u32) {
        let own = tile + row * comptime!(ROW_BYTES as u32) + unit % 8 * 16;
        #[unroll]
        for panel in 0..comptime!(size.1 / PANEL) {
            ptx::clear_shared_if(!rows.has(row as i32), own + comptime!((panel * size.0 * ROW_BYTES) as u32), 4usize);
        }
    }
}

#[cube]
pub(super) fn end_scrubbing(group: u32) {
    ptx::fence_async();
    ptx::group_sync(GROUP_BARRIERS + group);
}
