//! The statistics of a tile of queries, from what forward saved: `delta = rowsum(O * dO) - dlse` and the normalizer.

use super::plan::Operand;
use crate::{
    algorithm::delta_for_keys,
    engine::common::BackwardTensors,
    launch::{Binding, Buffer, DeviceTensor, Real, View, real},
    problem::Problem,
    tile::{Format, OCTET, Registers, ptx},
};
use cubecl::prelude::*;

/// Eight lanes share a row, and each reads an octet at a time.
const PANEL: usize = 8 * OCTET;

/// How a cube takes a tile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeltaTile {
    /// As the products take dO.
    pub operand: Operand,
    /// No more than there are units.
    pub queries: usize,
    pub units: usize,
}

impl DeltaTile {
    /// The rows that a unit has a share in.
    fn passes(self) -> usize {
        (8 * self.queries).div_ceil(self.units)
    }

    fn panels(self) -> usize {
        self.operand.channels.div_ceil(PANEL)
    }

    /// For a tensor whose values have `size` bytes.
    fn registers(self, name: &'static str, size: usize) -> Registers {
        Registers::new(name, self.passes() * self.panels() * OCTET * size / 4)
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Deltas {
    out: View,
    out_gradient: View,
    lse_gradient: View,
    normalizer: Buffer,
    /// Each query's is left here too.
    deltas: Buffer,
    heads: u32,
    queries: u32,
}

impl Deltas {
    /// `out_gradient` is [`readable`].
    pub fn bind(problem: &Problem, tensors: &BackwardTensors<'_>, out_gradient: &DeviceTensor) -> DeltasLaunch {
        DeltasLaunch {
            out: View::read(&tensors.saved.out),
            out_gradient: View::read(out_gradient),
            lse_gradient: tensors.incoming.lse.as_ref().map_or_else(View::absent, View::read),
            normalizer: Binding::read(&tensors.saved.normalizer),
            deltas: Binding::write(tensors.deltas),
            heads: problem.heads as u32,
            queries: problem.queries as u32,
        }
    }
}

/// The first query of a tile.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct FirstQuery {
    pub batch: i32,
    pub head: i32,
    pub query: u32,
}

/// The statistics of the query that falls to a unit, if one does.
#[derive(CubeType)]
pub struct OwnStatistics {
    pub exist: bool,
    /// In the tile.
    pub row: u32,
    /// In the order of a [`statistics_tile`].
    pub values: Sequence<Real>,
}

#[cube]
impl Deltas {
    fn registers(&self, #[comptime] tile: DeltaTile) -> comptime_type!([Registers; 2]) {
        let (out, gradient) = (self.out.size(), self.out_gradient.size());
        comptime!([tile.registers("out", out), tile.registers("gradient", gradient)])
    }

    /// At the start of the kernel.
    pub fn declare(&self, #[comptime] tile: DeltaTile) {
        let registers = self.registers(tile);
        ptx::declare(comptime!(registers.to_vec()));
    }

    /// Starts to load O and dO.
    pub fn load(&self, first: FirstQuery, #[comptime] tile: DeltaTile) {
        let (into, panels, octets) =
            (self.registers(tile), comptime!(tile.panels()), comptime!(tile.passes() * tile.panels()));
        #[unroll]
        for octet in 0..octets {
            let row = UNIT_POS_X / 8 + comptime!((octet / panels * tile.units / 8) as u32);
            let (query, channel) = (first.query + row, UNIT_POS_X % 8 * 8 + comptime!((octet % panels * PANEL) as u32));
            let inside = row < comptime!(tile.queries as u32) && query < self.queries && self.out.has(channel);
            let address = self.out.address(first.batch, first.head, query as i32, channel);
            self.out.load_octet(inside, address, comptime!(into[0].chunk(octet, into[0].len / octets)));
            let address = self.out_gradient.address(first.batch, first.head, query as i32, channel);
            self.out_gradient.load_octet(inside, address, comptime!(into[1].chunk(octet, into[1].len / octets)));
        }
    }

    /// Each of a row's eight lanes keeps the sum of one pass, so that all are stored together.
    fn own_dot(&self, #[comptime] tile: DeltaTile) -> Real {
        let (from, panels, octets) =
            (self.registers(tile), comptime!(tile.panels()), comptime!(tile.passes() * tile.panels()));
        let mut own = real(0.0);
        #[unroll]
        for pass in 0..comptime!(tile.passes()) {
            let mut dot = real(0.0);
            #[unroll]
            for value in 0..comptime!(panels * OCTET) {
                let (octet, i) = (comptime!(pass * panels + value / OCTET), comptime!(value % OCTET));
                let mut gradient = self.out_gradient.value(comptime!(from[1].chunk(octet, from[1].len / octets)), i);
                // As the products will see it, or else a row of dS would not sum to zero.
                if comptime!(tile.operand.format == Format::F32) {
                    gradient = ptx::round_to_tf32(gradient);
                }
                dot += self.out.value(comptime!(from[0].chunk(octet, from[0].len / octets)), i) * gradient;
            }
            #[unroll]
            for level in 0..3u32 {
                dot += ptx::shuffle_xor::<Real>(dot, comptime!(1u32 << level));
            }
            own = select(UNIT_POS_X % 8 == comptime!(pass as u32), dot, own);
        }
        own
    }

    /// For the whole cube, after [`Self::load`]. A query past the tensor gets statistics that make its weights zero.
    pub fn finish(&self, first: FirstQuery, #[comptime] tile: DeltaTile) -> OwnStatistics {
        let row = UNIT_POS_X / 8 + UNIT_POS_X % 8 * comptime!((tile.units / 8) as u32);
        let (exist, query) = (row < comptime!(tile.queries as u32), first.query + row);
        let matrix = first.batch as usize * self.heads as usize + first.head as usize;
        let (is_inside, index) = (exist && query < self.queries, matrix * self.queries as usize + query as usize);
        let mut max = real(0.0);
        let mut log_sum = real(f64::INFINITY);
        let mut to_lse = real(0.0);
        if is_inside {
            max = self.normalizer.load::<Real>(index * 2);
            log_sum = self.normalizer.load::<Real>(index * 2 + 1);
            if self.lse_gradient.buffer.is_bound() {
                to_lse =
                    self.lse_gradient.load(self.lse_gradient.offset(first.batch, first.head, query as i32), 0usize);
            }
        }
        let delta = self.own_dot(tile) - to_lse;
        if is_inside {
            self.deltas.store::<Real>(index, delta);
        }
        let mut values = Sequence::<Real>::new();
        values.push(max);
        values.push(log_sum);
        values.push(delta_for_keys(delta, log_sum));
        OwnStatistics { exist, row, values }
    }
}
