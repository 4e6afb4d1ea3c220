//! A small decoder over bytes, which trains on packed documents.

use super::data::Batch;
use burn::{
    module::Module,
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig, loss::CrossEntropyLossConfig},
    tensor::{Device, Tensor, activation::silu},
    train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep},
};
use burn_flash_attention::{
    Attention, Mask, Packing,
    nn::{GroupedQueryAttention, GroupedQueryAttentionConfig},
};

const VOCABULARY: usize = 256;

#[derive(Module, Debug)]
pub struct Decoder {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: RmsNorm,
    attention: GroupedQueryAttention,
    feed_norm: RmsNorm,
    widen: Linear,
    narrow: Linear,
}

impl Decoder {
    pub fn new(width: usize, layers: usize, device: &Device) -> Self {
        let (norm, linear) = (
            || RmsNormConfig::new(width).init(device),
            |inputs, outputs| LinearConfig::new(inputs, outputs).init(device),
        );
        let block = |_| Block {
            attention_norm: norm(),
            attention: GroupedQueryAttentionConfig::new(width, 4, 2).init(device),
            feed_norm: norm(),
            widen: linear(width, 2 * width),
            narrow: linear(2 * width, width),
        };
        Self {
            embedding: EmbeddingConfig::new(VOCABULARY, width).init(device),
            blocks: (0..layers).map(block).collect(),
            norm: norm(),
            head: linear(width, VOCABULARY),
        }
    }

    fn predict(&self, Batch { inputs, targets, positions }: Batch) -> ClassificationOutput {
        let (packing, causal) = (Packing::position_ids(positions.clone()), Attention::new().mask(Mask::causal()));
        let mut x: Tensor<2> = self.embedding.forward(inputs.unsqueeze()).squeeze_dim(0);
        for block in &self.blocks {
            x = x.clone()
                + block.attention.forward_packed(block.attention_norm.forward(x), positions.clone(), &packing, &causal);
            x = x.clone() + block.narrow.forward(silu(block.widen.forward(block.feed_norm.forward(x))));
        }
        let logits = self.head.forward(self.norm.forward(x));
        let loss = CrossEntropyLossConfig::new().init(&logits.device()).forward(logits.clone(), targets.clone());
        ClassificationOutput::new(loss, logits, targets)
    }
}

impl TrainStep for Decoder {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = self.predict(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Decoder {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.predict(batch)
    }
}
