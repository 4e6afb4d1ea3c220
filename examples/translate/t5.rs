//! T5: an encoder on a pack, and a decoder that reads two caches, its own and the encoder's.

use super::checkpoint::Checkpoint;
use burn::{
    module::Module,
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    tensor::{DType, Device, Int, Tensor, activation::relu},
};
use burn_flash_attention::{
    Attention, CacheError, Packing, Step,
    nn::{GroupedQueryAttention, GroupedQueryAttentionConfig},
};
use serde::Deserialize;

/// From Hugging Face's names to those below.
const RENAMES: [(&str, &str); 13] = [
    (r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias", "bias"),
    (r"layer\.0\.SelfAttention", "attention"),
    (r"layer\.0\.layer_norm", "attention_norm"),
    (r"layer\.1\.EncDecAttention", "cross"),
    (r"^(decoder.*)layer\.1\.layer_norm", "${1}cross.norm"),
    (r"layer\.\d\.DenseReluDense\.", ""),
    (r"layer\.\d\.layer_norm", "feed_norm"),
    (r"\.q\.", ".query."),
    (r"\.k\.", ".key."),
    (r"\.v\.", ".value."),
    (r"\.o\.", ".output."),
    (r"\.block\.", ".layers."),
    ("final_layer_norm", "norm"),
];

#[derive(Deserialize)]
pub struct T5Config {
    pub vocab_size: usize,
    pub d_kv: usize,
    pub num_heads: usize,
    pub decoder_start_token_id: u32,
    pub eos_token_id: u32,
    pub relative_attention_max_distance: Option<usize>,
    d_model: usize,
    d_ff: usize,
    num_layers: usize,
    num_decoder_layers: Option<usize>,
    relative_attention_num_buckets: usize,
    layer_norm_epsilon: f64,
}

impl T5Config {
    /// Refuses a model that this example would compute wrongly.
    pub fn parse(json: serde_json::Value) -> Result<Self, String> {
        let is_first_t5 = json["model_type"] == "t5"
            && json["feed_forward_proj"].as_str().is_none_or(|kind| kind == "relu")
            && json["tie_word_embeddings"] != false;
        if !is_first_t5 {
            return Err("this example runs the first T5 alone, with ReLU and tied embeddings".into());
        }
        serde_json::from_value(json).map_err(|error| format!("cannot use config.json: {error}"))
    }

    pub fn decoder_layers(&self) -> usize {
        self.num_decoder_layers.unwrap_or(self.num_layers)
    }
}

#[derive(Module, Debug)]
pub struct T5 {
    shared: Embedding,
    pub encoder: Stack,
    pub decoder: Stack,
}

#[derive(Module, Debug)]
pub struct Stack {
    /// `[buckets, heads]`, for all layers.
    pub bias: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
}

#[derive(Module, Debug)]
struct Layer {
    attention_norm: RmsNorm,
    attention: GroupedQueryAttention,
    /// Only in the decoder.
    cross: Option<Cross>,
    feed_norm: RmsNorm,
    wi: Linear,
    wo: Linear,
}

#[derive(Module, Debug)]
struct Cross {
    norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    heads: usize,
}

impl Cross {
    fn split(&self, x: Tensor<2>, device: &Device) -> Tensor<3> {
        let [tokens, channels] = x.dims();
        x.reshape([tokens, self.heads, channels / self.heads]).to_device(device)
    }
}

impl Layer {
    fn feed(&self, x: Tensor<2>) -> Tensor<2> {
        x.clone() + self.wo.forward(relu(self.wi.forward(self.feed_norm.forward(x))))
    }
}

/// The encoder's keys and values in a cache, and who attends to them.
pub struct Memory<'a> {
    pub step: &'a Step,
    /// Of each sentence's queries, on the cache's device.
    pub offsets: Tensor<1, Int>,
    pub attention: &'a Attention,
}

impl T5 {
    pub fn load(checkpoint: &Checkpoint, config: &T5Config, device: &Device) -> Result<Self, String> {
        let (width, heads, joined) = (config.d_model, config.num_heads, config.num_heads * config.d_kv);
        let norm = || RmsNormConfig::new(width).with_epsilon(config.layer_norm_epsilon).init(device);
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(false).init(device);
        let attention = GroupedQueryAttentionConfig::new(width, heads, heads)
            .with_head_size(Some(config.d_kv))
            .with_rotary_size(Some(0));
        let cross = || {
            let [query, key, value] = [(); 3].map(|()| linear(width, joined));
            Cross { norm: norm(), query, key, value, output: linear(joined, width), heads }
        };
        let layer = |is_decoder: bool| Layer {
            attention_norm: norm(),
            attention: attention.init(device),
            cross: is_decoder.then(cross),
            feed_norm: norm(),
            wi: linear(width, config.d_ff),
            wo: linear(config.d_ff, width),
        };
        let stack = |layers: usize, is_decoder: bool| Stack {
            bias: EmbeddingConfig::new(config.relative_attention_num_buckets, heads).init(device),
            layers: (0..layers).map(|_| layer(is_decoder)).collect(),
            norm: norm(),
        };
        let mut model = Self {
            shared: EmbeddingConfig::new(config.vocab_size, width).init(device),
            encoder: stack(config.num_layers, false),
            decoder: stack(config.decoder_layers(), true),
        };
        checkpoint.load(
            &mut model,
            DType::F32,
            &RENAMES,
            &["embed_tokens", "lm_head", "cross.relative_attention_bias"],
        )?;
        Ok(model)
    }

    /// Encodes packed `tokens`, and writes the keys and values that each layer of the decoder makes of them into `step`.
    pub fn encode(
        &self,
        tokens: Tensor<1, Int>,
        packing: &Packing,
        attention: &Attention,
        step: &Step,
    ) -> Result<(), CacheError> {
        let positions = packing.positions(tokens.dims()[0]);
        let run = |x: Tensor<2>, layer: &Layer| {
            let normed = layer.attention_norm.forward(x.clone());
            layer.feed(x + layer.attention.forward_packed(normed, positions.clone(), packing, attention))
        };
        let embedded = self.shared.weight.val().select(0, tokens);
        let (memory, device) =
            (self.encoder.norm.forward(self.encoder.layers.iter().fold(embedded, run)), step.positions().device());
        for (number, cross) in self.decoder.layers.iter().flat_map(|layer| &layer.cross).enumerate() {
            let [k, v] = [&cross.key, &cross.value].map(|linear| cross.split(linear.forward(memory.clone()), &device));
            step.write(number, k, v)?;
        }
        Ok(())
    }

    /// The logits of what follows each of a step's `tokens`.
    pub fn decode(
        &self,
        tokens: Tensor<1, Int>,
        step: &Step,
        attention: &Attention,
        memory: &Memory<'_>,
    ) -> Result<Tensor<2>, CacheError> {
        let embedding = self.shared.weight.val();
        let mut x = embedding.clone().select(0, tokens);
        for (number, layer) in self.decoder.layers.iter().enumerate() {
            x = x.clone() + layer.attention.forward_cached(layer.attention_norm.forward(x), step, number, attention)?;
            if let Some(cross) = &layer.cross {
                let q = cross.split(cross.query.forward(cross.norm.forward(x.clone())), &memory.offsets.device());
                let keys = memory.step.keys(number)?.query_offsets(memory.offsets.clone());
                let out = memory.attention.try_forward_cached(q, &keys)?.to_device(&x.device());
                x = x + cross.output.forward(out.flatten(1, 2));
            }
            x = layer.feed(x);
        }
        let scale = (embedding.dims()[1] as f64).powf(-0.5);
        Ok((self.decoder.norm.forward(x) * scale).matmul(embedding.transpose()))
    }
}
