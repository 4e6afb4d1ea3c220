//! The epilogue of the forward pass.
//!
//! Plain stores hold a warp up until they have left its multiprocessor. Where there is room, the warp leaves its strip
//! in shared memory instead, and TMA stores it while the warp goes on.

use crate::{
    algorithm::{Output, Partials, SplitKv, Targets},
    engine::{
        hopper::{
            tiles::{ForwardTiles, PANEL},
            tma::panel_map,
        },
        tensor_core::{FinishedRows, lane},
    },
    geometry::Job,
    launch::Real,
    tile::{OCTET, Registers, SharedMemory, Tile, ptx},
};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Epilogue {
    pub output: Output,
    pub partials: ComptimeOption<Partials>,
    /// Only with a TMA store.
    map: ComptimeOption<TensorMap<u16, Tiled>>,
}

impl Epilogue {
    pub fn bind(job: Job<'_>, targets: Targets<'_>, split: &SplitKv, tiles: ForwardTiles) -> EpilogueLaunch {
        let map = tiles.has_tma_store.then(|| {
            // Its rows have room for whole octets, and backward reads them so.
            let mut padded = targets.out.clone();
            padded.shape[3] = padded.shape[3].next_multiple_of(OCTET);
            panel_map(&padded, tiles.layout().out.layout.rows)
        });
        EpilogueLaunch { output: Output::bind(job, targets), partials: split.partials().into(), map: map.into() }
    }
}

/// Rounds the warp's rows of O into `strip`, a square of 16 channels at a time.
#[cube]
fn write_strip(strip: Tile, rows: &FinishedRows, #[comptime] o: Registers) {
    let own = strip.from(lane() % 16, lane() / 16 * 8);
    #[unroll]
    for square in 0..comptime!(o.len / 8) {
        let mut blocks = Sequence::<u32>::new();
        #[unroll]
        for block in 0..4usize {
            let (i, factor) = (comptime!(8 * square + 2 * block), rows.factors[comptime!(block % 2)]);
            let pair = (ptx::get::<Real>(o, i) * factor, ptx::get::<Real>(o, comptime!(i + 1)) * factor);
            blocks.push(ptx::pack(pair.0, pair.1, comptime!(strip.layout.format)));
        }
        ptx::stmatrix(
            own.at(0usize, comptime!(16 * square)),
            blocks[0usize],
            blocks[1usize],
            blocks[2usize],
            blocks[3usize],
        );
    }
}

#[cube]
fn store_through_tma(map: u64, shared: SharedMemory, rows: &FinishedRows, #[comptime] tiles: ForwardTiles) {
    let strip = shared.tile(comptime!(tiles.layout().out), ptx::uniform(UNIT_POS_X / 32));
    // The last item's store must have read the strip before any lane writes it.
    ptx::tma_store_wait();
    ptx::warp_sync();
    write_strip(strip, rows, comptime!(tiles.products().o.result));
    // All lanes' writes must be visible to TMA before one lane starts the store.
    ptx::fence_async();
    ptx::warp_sync();
    let row = ptx::uniform(rows.row as u32) as i32;
    #[unroll]
    for panel in 0..comptime!(tiles.operands.v.channels.div_ceil(PANEL)) {
        let (from, channel) = (strip.at(0usize, comptime!(panel * PANEL)), comptime!((panel * PANEL) as i32));
        ptx::tma_store(from, map, channel, row, rows.head, rows.batch);
    }
}

#[cube]
impl Epilogue {
    /// For a whole warp. TMA cannot leave out another sequence's rows, so a strip that is cut takes plain stores.
    pub fn store(&self, shared: SharedMemory, rows: &FinishedRows, #[comptime] tiles: ForwardTiles) {
        let o = comptime!(tiles.products().o.result);
        #[comptime]
        match &self.map {
            ComptimeOption::Some(map) => {
                if plane_all(rows.all_exist()) {
                    store_through_tma(tensor_map_address(map), shared, rows, tiles);
                } else {
                    rows.store(&self.output, o);
                }
            }
            ComptimeOption::None => rows.store(&self.output, o),
        }
    }

    /// Before a warp ends, since its shared memory ends with the cube.
    pub fn finish(&self) {
        if self.map.is_some() {
            ptx::tma_store_wait();
        }
    }
}
