//! A small GPT over bytes.

use crate::{
    attention::CausalAttention,
    settings::{HEAD_SIZE, Settings},
    text::VOCABULARY,
};
use burn::{
    module::{Module, Param},
    nn::{Embedding, Linear},
    tensor::{Device, Int, Tensor, TensorData, activation::relu},
};
use rand::{RngExt, rngs::StdRng};
use rand_distr::StandardNormal;

const WEIGHT_DEVIATION: f32 = 0.02;
const NORM_EPSILON: f32 = 1e-5;

#[derive(Module, Debug)]
pub struct Gpt {
    tokens: Embedding,
    positions: Param<Tensor<2>>,
    blocks: Vec<Block>,
    head: Linear,
}

#[derive(Module, Debug)]
struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    widen: Linear,
    narrow: Linear,
}

impl Gpt {
    /// Burn's initialisers draw from the device when a weight is first used. These weights come from
    /// `rng` at once, so they are the same for every attention and every device.
    pub fn new(settings: &Settings, rng: &mut StdRng, device: &Device) -> Self {
        let width = settings.width();
        let mut matrix = |rows: usize, columns: usize| {
            let values = (0..rows * columns).map(|_| WEIGHT_DEVIATION * rng.sample::<f32, _>(StandardNormal));
            Param::from_data(TensorData::new(values.collect(), [rows, columns]), device)
        };
        let tokens = Embedding { weight: matrix(VOCABULARY, width) };
        let positions = matrix(settings.context, width);
        let mut linear = |inputs, outputs| Linear { weight: matrix(inputs, outputs), bias: None };
        let blocks = (0..settings.layers)
            .map(|_| Block {
                query: linear(width, width),
                key: linear(width, width),
                value: linear(width, width),
                output: linear(width, width),
                widen: linear(width, 4 * width),
                narrow: linear(4 * width, width),
            })
            .collect();
        Self { tokens, positions, blocks, head: linear(width, VOCABULARY) }
    }

    /// From `[batch, context]` tokens to the logits of their successors, `[batch * context, VOCABULARY]`.
    pub fn forward(&self, tokens: Tensor<2, Int>, attention: &CausalAttention) -> Tensor<2> {
        let [batch, _] = tokens.dims();
        let embedded = self.tokens.forward(tokens) + self.positions.val().unsqueeze();
        let x = self.blocks.iter().fold(embedded.flatten(0, 1), |x, block| block.forward(x, batch, attention));
        self.head.forward(rms_norm(x))
    }
}

impl Block {
    /// `x` is `[batch * context, width]`.
    fn forward(&self, x: Tensor<2>, batch: usize, attention: &CausalAttention) -> Tensor<2> {
        let [rows, width] = x.dims();
        let normed = rms_norm(x.clone());
        let heads = [&self.query, &self.key, &self.value].map(|projection| {
            let by_head = [batch, rows / batch, width / HEAD_SIZE, HEAD_SIZE];
            projection.forward(normed.clone()).reshape(by_head).swap_dims(1, 2)
        });
        let x = x + self.output.forward(attention.forward(heads).swap_dims(1, 2).reshape([rows, width]));
        x.clone() + self.narrow.forward(relu(self.widen.forward(rms_norm(x))))
    }
}

/// It needs no gain, since a linear layer always follows.
fn rms_norm(x: Tensor<2>) -> Tensor<2> {
    x.clone() / (x.square().mean_dim(1) + NORM_EPSILON).sqrt()
}
