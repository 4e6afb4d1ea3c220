//! Storing the output of the forward pass.
//!
//! Plain stores hold a warp up until they have left its multiprocessor. Given an *outbox* in shared memory, the
//! warp leaves its strip there, and TMA stores it meanwhile.

use crate::{
    call::Targets,
    engine::hopper::tile::panel_map,
    engine::tensor_core::{
        OCTET,
        lanes::lane,
        ptx::{self, PANEL, ROW_BYTES, Registers},
        store::{Closed, Results},
    },
    launch::Real,
    plan::ForwardTiles,
};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

/// The rows of a warp.
const STRIP: usize = 16;
const PANEL_BYTES: u32 = (STRIP * ROW_BYTES) as u32;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Output {
    pub results: Results,
    /// Only with an outbox.
    map: ComptimeOption<TensorMap<u16, Tiled>>,
}

impl Output {
    pub fn bind(targets: Targets<'_>, tiles: ForwardTiles) -> OutputLaunch {
        let map = tiles.has_outbox.then(|| {
            // Its rows have room for whole octets, and backward reads them so.
            let mut padded = targets.out.clone();
            padded.shape[3] = padded.shape[3].next_multiple_of(OCTET);
            panel_map(&padded, STRIP)
        });
        OutputLaunch::new(Results::bind(targets), map.into())
    }
}

/// Rounds the warp's rows into swizzled panels at `strip`, a square of 16 channels at a time.
#[cube]
fn write_strip(strip: u32, closed: &Closed, #[comptime] sums: Registers, #[comptime] tiles: ForwardTiles) {
    let own = strip + ptx::place_in_tile(lane() % 16, lane() / 16 * 16, comptime!(ROW_BYTES as u32));
    #[unroll]
    for square in 0..comptime!(sums.len / 8) {
        let mut blocks = Sequence::<u32>::new();
        #[unroll]
        for block in 0..4usize {
            let (i, factor) = (comptime!(8 * square + 2 * block), closed.factors[comptime!(block % 2)]);
            let pair = (ptx::get::<Real>(sums, i) * factor, ptx::get::<Real>(sums, comptime!(i + 1)) * factor);
            blocks.push(ptx::pack(pair.0, pair.1, tiles.heads.operand));
        }
        let address = (own ^ comptime!(square as u32 % 4 * 32)) + comptime!(square as u32 / 4 * PANEL_BYTES);
        ptx::store_blocks(address, blocks[0usize], blocks[1usize], blocks[2usize], blocks[3usize]);
    }
}

#[cube]
fn send(map: u64, outbox: u32, closed: &Closed, #[comptime] sums: Registers, #[comptime] tiles: ForwardTiles) {
    let strip = outbox + ptx::uniform(UNIT_POS_X / 32) * comptime!((tiles.width / PANEL) as u32 * PANEL_BYTES);
    ptx::wait_for_tensor_stores();
    ptx::warp_sync();
    write_strip(strip, closed, sums, tiles);
    ptx::fence_async();
    ptx::warp_sync();
    let row = ptx::uniform(closed.row as u32) as i32;
    #[unroll]
    for panel in 0..comptime!(tiles.heads.weighting.div_ceil(PANEL)) {
        let (from, channel) = (strip + comptime!(panel as u32 * PANEL_BYTES), comptime!((panel * PANEL) as i32));
        ptx::tensor_store(from, map, channel, row, closed.head, closed.batch);
    }
}

#[cube]
impl Output {
    /// For a whole warp. TMA cannot leave out another sequence's rows, so a strip that is cut takes plain stores.
    pub fn store(&self, outbox: u32, closed: &Closed, #[comptime] sums: Registers, #[comptime] tiles: ForwardTiles) {
        #[comptime]
        match &self.map {
            ComptimeOption::Some(map) => {
                if plane_all(closed.has_all_rows()) {
                    send(tensor_map_address(map), outbox, closed, sums, tiles);
                } else {
                    self.results.store(closed, sums);
                }
            }
            ComptimeOption::None => self.results.store(closed, sums),
        }
    }

    /// Before a warp ends, since its shared memory ends with the cube.
    pub fn finish(&self) {
        if self.map.is_some() {
            ptx::wait_for_tensor_stores();
        }
    }
}
