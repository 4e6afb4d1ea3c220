//! An operation that is a launch or two: a product, a norm, a rotation or an append.

use super::FusedAttention;
use burn::{
    backend::{Cube, tensor::FloatTensor},
    tensor::{DType, Shape},
};
use burn_cubecl::tensor::CubeTensor;
use burn_flash_attention_kernels::DeviceTensor;
use cubecl::prelude::Client;
use std::{sync::Arc, vec};

type Launch = dyn Fn(&Client, Vec<CubeTensor>) -> Vec<DeviceTensor> + Send + Sync;

pub(super) struct Operation {
    pub name: &'static str,
    /// Under fusion, it is sent on at once.
    pub is_urgent: bool,
    pub outputs: Vec<(Shape, DType)>,
    /// It may give a pack as a batch of one.
    pub launch: Box<Launch>,
}

impl Operation {
    pub fn new(
        name: &'static str,
        outputs: Vec<(Shape, DType)>,
        launch: impl Fn(&Client, Vec<CubeTensor>) -> Vec<DeviceTensor> + Send + Sync + 'static,
    ) -> Self {
        Self { name, is_urgent: false, outputs, launch: Box::new(launch) }
    }

    pub fn run(self, inputs: impl IntoIterator<Item = FloatTensor<Cube>>) -> vec::IntoIter<FloatTensor<Cube>> {
        Cube::custom(&Arc::new(self), inputs.into_iter().collect()).into_iter()
    }
}
