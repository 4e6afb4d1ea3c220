//! The sizes and tensors with which each variant is drawn.

use crate::catalogue::*;
use burn::tensor::{Device, Tensor, TensorData};
use burn_flash_attention::{Mask, Score};

const GRID_SIDE: usize = 16;
const TOKENS: usize = GRID_SIDE * GRID_SIDE;

pub enum Rule {
    Mask(Mask),
    Score(Score),
    CausalScore(Score),
}

pub struct Exhibit {
    pub name: &'static str,
    pub queries: usize,
    pub keys: usize,
    pub rule: Rule,
}

pub fn all(device: &Device) -> [Exhibit; 11] {
    let square = |name, rule| Exhibit { name, queries: TOKENS, keys: TOKENS, rule };
    let is_global: [bool; TOKENS] = std::array::from_fn(|token| matches!(token, 0..4 | 100..102));
    let binary_tree: Vec<_> = (0..31_usize).map(|node| node.checked_sub(1).map(|before| before / 2)).collect();
    [
        square("prefix_lm", Rule::Mask(prefix_lm(Tensor::from_data([96], device)))),
        square("dilated_window", Rule::Mask(dilated_window(8, 6))),
        square("chunked", Rule::Mask(chunked(64))),
        square("top_k_blocks", Rule::Mask(top_k_blocks(affinity(TOKENS / 16, device), 16, 3))),
        square("global_plus_window", Rule::Mask(global_plus_window(Tensor::from_data([is_global], device), 16))),
        square("neighbourhood_2d", Rule::Mask(neighbourhood_2d(GRID_SIDE, GRID_SIDE, 7))),
        square("block_diffusion", Rule::Mask(block_diffusion(TOKENS / 2, 16))),
        Exhibit {
            name: "tree_attention",
            queries: binary_tree.len(),
            keys: binary_tree.len() + 9,
            rule: Rule::Mask(tree_attention(&binary_tree, device)),
        },
        square("t5_bias", Rule::Score(t5_bias(t5_table(device), 128))),
        square("t5_causal_bias", Rule::CausalScore(t5_causal_bias(t5_causal_table(device), 128))),
        square("swin_bias", Rule::Score(swin_bias(swin_table(device), GRID_SIDE))),
    ]
}

/// Falls from bucket to bucket, and faster for keys after the query, so that both sides show.
fn t5_table(device: &Device) -> Tensor<2> {
    let side = |slope: f32| (0..16).map(move |bucket| -slope * bucket as f32);
    one_head(side(0.1).chain(side(0.2)).collect(), device)
}

fn t5_causal_table(device: &Device) -> Tensor<2> {
    one_head((0..32).map(|bucket| -0.07 * bucket as f32).collect(), device)
}

/// Irregular, and with no ties.
fn affinity(blocks: usize, device: &Device) -> Tensor<4> {
    let values = (0..blocks * blocks).map(|pair| (pair * pair * pair % 257) as f32).collect();
    Tensor::from_data(TensorData::new(values, [1, 1, blocks, blocks]), device)
}

/// Falls with the distance on the grid.
fn swin_table(device: &Device) -> Tensor<2> {
    let offsets = || (1 - GRID_SIDE as i32..GRID_SIDE as i32).map(|offset| offset as f32);
    one_head(offsets().flat_map(|dy| offsets().map(move |dx| -0.2 * dy.hypot(dx))).collect(), device)
}

fn one_head(biases: Vec<f32>, device: &Device) -> Tensor<2> {
    let shape = [biases.len(), 1];
    Tensor::from_data(TensorData::new(biases, shape), device)
}
