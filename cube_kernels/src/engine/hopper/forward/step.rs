//! One step of a consumer's mainloop, in the three parts between which the mainloop does its other work.

use super::args::Memory;
use crate::{
    algorithm::{Columns, Rows, Softmax},
    engine::{
        hopper::{pipeline::ItemQueue, tiles::STRIP, warpgroups::PingPong},
        tensor_core::{Warp, read_bias, read_result, rescale, write_rounded},
    },
    launch::Real,
    tile::{Tile, ptx},
};
use cubecl::prelude::*;

/// Starts `O += P V`, with the V of iteration `iter`.
#[cube]
pub(super) fn start_output(memory: &Memory, iter: u32) {
    let products = comptime!(memory.tiles.products());
    memory.v_pipeline.consumer_wait(iter);
    ptx::wgmma_fence();
    ptx::wgmma_registers(products.o, products.p, memory.v(iter));
    ptx::wgmma_commit();
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Iteration {
    pub iter: u32,
    /// Of its item.
    #[cube(comptime)]
    pub is_first: bool,
}

#[cube]
impl Iteration {
    /// Starts its S, and the `P V` of the step before.
    pub fn start(&self, memory: &Memory, ping_pong: PingPong, q: Tile) {
        let products = comptime!(memory.tiles.products());
        memory.k_pipeline.consumer_wait(self.iter);
        ping_pong.wait();
        let k = memory.k(self.iter);
        ptx::wgmma_fence();
        ptx::wgmma_tiles(products.s, q, k.t());
        ptx::wgmma_commit();
        if comptime!(self.is_first) {
            ping_pong.pass();
            ptx::clear(products.o.result);
        } else {
            start_output(memory, self.iter - 1);
            ping_pong.pass();
        }
    }

    /// Waits for its S, which frees its K, and gives the unit's bias if that came with K. If it `is_last`, that also
    /// frees the Q of the cube's `nth` item.
    pub fn wait_for_scores(&self, memory: &Memory, queue: ItemQueue, nth: u32, is_last: bool) -> Sequence<Real> {
        let tiles = comptime!(memory.tiles);
        let bias = if comptime!(tiles.bias.is_some()) {
            read_bias(memory.bias(self.iter).down(UNIT_POS_X / 32, STRIP), 0u32, comptime!(tiles.fragment()))
        } else {
            Sequence::<Real>::new()
        };
        ptx::wgmma_wait(comptime!(usize::from(!self.is_first)));
        memory.k_pipeline.consumer_release(self.iter);
        queue.pipeline.consumer_release_if(is_last, nth);
        bias
    }

    /// Turns S into P. The registers of P and O are written only once the last `P V` has ended.
    pub fn softmax(
        &self,
        memory: &Memory,
        rows: &Rows,
        columns: Columns,
        bias: &Sequence<Real>,
        softmax: &mut Softmax,
    ) {
        let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.products()));
        let mut scores = read_result(products.s);
        softmax.step::<Warp>(rows, columns, &mut scores, bias);
        if comptime!(!self.is_first) {
            if comptime!(tiles.rescales_lazily()) {
                // It returns at once, but keeps ptxas from moving the next wait ahead of the softmax.
                memory.v_pipeline.consumer_wait(self.iter - 1);
            }
            ptx::wgmma_wait(0usize);
            memory.v_pipeline.consumer_release(self.iter - 1);
        }
        write_rounded(products.p, &scores);
        if comptime!(!self.is_first) {
            rescale(&*softmax, products.o.result, comptime!(tiles.rescales_lazily()));
        }
    }
}
