//! The tensors of a backward pass, in which queries and keys can change places.

use crate::{
    algorithm::{Statistics, StatisticsLaunch},
    launch::{DeviceTensor, View},
    problem::{Gradients, Incoming, Outputs},
};
use cubecl::prelude::*;

pub struct BackwardTensors<'a> {
    pub saved: &'a Outputs<DeviceTensor>,
    pub incoming: &'a Incoming<DeviceTensor>,
    pub gradients: &'a Gradients<DeviceTensor>,
    /// Where the engine leaves each query's `rowsum(O * dO) - dlse`.
    pub deltas: &'a DeviceTensor,
    /// Whether the saved output is of more keys than this call has.
    pub is_shard: bool,
}

impl BackwardTensors<'_> {
    /// The gradients of a kernel's rows: dK and dV, or dQ alone.
    pub fn results(&self, transposed: bool) -> [Option<&DeviceTensor>; 2] {
        let Gradients { q, k, v, .. } = self.gradients;
        if transposed { [Some(k), Some(v)] } else { [Some(q), None] }
    }

    pub fn statistics(&self) -> StatisticsLaunch {
        Statistics::bind(&self.saved.normalizer, self.deltas)
    }
}

/// The two tensors of the queries, Q and dO, or those of the keys, K and V.
#[derive(CubeType, CubeLaunch)]
pub struct Side {
    /// Q or K. Its product with the other side's is S.
    pub qk: View,
    /// dO or V. Its product with the other side's is dP.
    pub vo: View,
}

impl Side {
    pub fn read([qk, vo]: [&DeviceTensor; 2]) -> SideLaunch {
        SideLaunch { qk: View::read(qk), vo: View::read(vo) }
    }

    pub fn write(tensors: [Option<&DeviceTensor>; 2]) -> SideLaunch {
        let [qk, vo] = tensors.map(|tensor| tensor.map_or_else(View::absent, View::write));
        SideLaunch { qk, vo }
    }
}

#[cube]
impl Side {
    /// `qk` if `which` is 0, and else `vo`.
    pub fn view(&self, #[comptime] which: usize) -> View {
        if comptime!(which == 0) { self.qk.alias() } else { self.vo.alias() }
    }
}

/// What belongs to a kernel's rows, and then what belongs to its columns.
pub fn oriented<T>(queries: T, keys: T, transposed: bool) -> [T; 2] {
    if transposed { [keys, queries] } else { [queries, keys] }
}
