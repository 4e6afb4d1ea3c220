//! The tensors of a backward pass, in which queries and keys can change places.

use crate::{DeviceTensor, Gradients, Incoming, Inputs, Outputs, algorithm::Statistics, launch::View};
use cubecl::prelude::*;

pub(super) struct Backward<'a> {
    pub inputs: &'a Inputs<DeviceTensor>,
    pub saved: &'a Outputs<DeviceTensor>,
    pub incoming: &'a Incoming<DeviceTensor>,
    pub gradients: &'a Gradients<DeviceTensor>,
    /// Where the engine leaves each query's mean weight gradient.
    pub deltas: &'a DeviceTensor,
}

impl Backward<'_> {
    /// The gradients of a kernel's rows. The incoming gradient has none.
    pub fn results(&self, transposed: bool) -> SideLaunch {
        match transposed {
            true => SideLaunch::new(View::write(&self.gradients.k), View::write(&self.gradients.v)),
            false => SideLaunch::new(View::write(&self.gradients.q), View::absent()),
        }
    }

    pub fn statistics(&self) -> <Statistics as LaunchArg>::RuntimeArg {
        Statistics::bind(&self.saved.normalizer, self.deltas)
    }
}

/// The two tensors of the queries, q and the incoming gradient, or those of the keys, k and v.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Side {
    /// Its products with the other side's are the scores.
    pub scoring: View,
    /// Its products with the other side's are the gradients of the weights.
    pub weighting: View,
}

impl Side {
    pub fn read([scoring, weighting]: [&DeviceTensor; 2]) -> SideLaunch {
        SideLaunch::new(View::read(scoring), View::read(weighting))
    }
}

/// What belongs to a kernel's rows, and then what belongs to its columns.
pub(super) fn oriented<T>(queries: T, keys: T, transposed: bool) -> [T; 2] {
    if transposed { [keys, queries] } else { [queries, keys] }
}
