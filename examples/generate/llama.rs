//! A Llama-like model that decodes through a paged cache.

use super::{
    checkpoint::Checkpoint,
    config::{Family, LlamaConfig},
};
use burn::{
    module::Module,
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    tensor::{
        DType, Device, Int, Tensor,
        activation::{gelu_approximate, silu},
    },
};
use burn_flash_attention::{
    Attention, CacheError, Precision, Step, linear_with,
    nn::{GroupedQueryAttention, GroupedQueryAttentionConfig},
    rms_norm,
};

/// From Hugging Face's names to those below.
pub const RENAMES: [(&str, &str); 8] = [
    (r"^model\.", ""),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("o_proj", "output"),
    ("q_norm", "query_norm"),
    ("k_norm", "key_norm"),
    (r"mlp\.", ""),
];

/// Of a model in f32, whose tokens then do not depend on how its steps are batched.
const PRECISION: Precision = Precision::Exact;

#[derive(Module, Debug)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    /// `None` if the embedding serves.
    lm_head: Option<Linear>,
    embedding_scale: f64,
}

#[derive(Module, Debug)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: GroupedQueryAttention,
    /// Gemma normalises the attention's output with it, and the others the feed-forward network's input.
    post_attention_layernorm: RmsNorm,
    /// Only Gemma has these two.
    pre_feedforward_layernorm: Option<RmsNorm>,
    post_feedforward_layernorm: Option<RmsNorm>,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Layer {
    fn new(config: &LlamaConfig, number: usize, device: &Device) -> Result<Self, String> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let attention = GroupedQueryAttentionConfig::new(width, config.num_attention_heads, config.key_heads())
            .with_head_size(Some(config.head_size()))
            .with_rope_frequencies(Some(config.rope_frequencies(number)?))
            .with_qk_norm(matches!(config.family, Family::Qwen3 | Family::Gemma3).then_some(config.rms_norm_eps))
            .with_precision(Some(PRECISION))
            .with_qkv_bias(config.attention_bias || config.family == Family::Qwen2)
            .with_output_bias(config.attention_bias && config.family != Family::Qwen2);
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(config.mlp_bias).init(device);
        Ok(Self {
            input_layernorm: norm(config, device),
            self_attn: attention.init(device),
            post_attention_layernorm: norm(config, device),
            pre_feedforward_layernorm: config.is_gemma().then(|| norm(config, device)),
            post_feedforward_layernorm: config.is_gemma().then(|| norm(config, device)),
            gate_proj: linear(width, inner),
            up_proj: linear(width, inner),
            down_proj: linear(inner, width),
        })
    }

    fn norms(&mut self) -> impl Iterator<Item = &mut RmsNorm> {
        let optional = [
            &mut self.pre_feedforward_layernorm,
            &mut self.post_feedforward_layernorm,
            &mut self.self_attn.query_norm,
            &mut self.self_attn.key_norm,
        ];
        optional.into_iter().flatten().chain([&mut self.input_layernorm, &mut self.post_attention_layernorm])
    }

    /// From the layer's input and what its attention has made of that.
    fn finish(&self, x: Tensor<2>, attended: Tensor<2>) -> Tensor<2> {
        let feed = |x: Tensor<2>, activation: fn(Tensor<2>) -> Tensor<2>| {
            project(&self.down_proj, activation(project(&self.gate_proj, x.clone())) * project(&self.up_proj, x))
        };
        match (&self.pre_feedforward_layernorm, &self.post_feedforward_layernorm) {
            (Some(before), Some(after)) => {
                let x = x + rms_norm(attended, &self.post_attention_layernorm);
                x.clone() + rms_norm(feed(rms_norm(x, before), gelu_approximate), after)
            }
            _ => {
                let x = x + attended;
                x.clone() + feed(rms_norm(x, &self.post_attention_layernorm), silu)
            }
        }
    }
}

fn project(layer: &Linear, x: Tensor<2>) -> Tensor<2> {
    linear_with(x, layer.weight.val(), layer.bias.as_ref().map(|bias| bias.val()), PRECISION)
}

fn norm(config: &LlamaConfig, device: &Device) -> RmsNorm {
    RmsNormConfig::new(config.hidden_size).with_epsilon(config.rms_norm_eps).init(device)
}

impl Llama {
    pub fn load(checkpoint: &Checkpoint, config: &LlamaConfig, dtype: DType, device: &Device) -> Result<Self, String> {
        let (width, layer) = (config.hidden_size, |number| Layer::new(config, number, device));
        let mut model = Self {
            embed_tokens: EmbeddingConfig::new(config.vocab_size, width).init(device),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_, _>>()?,
            norm: norm(config, device),
            lm_head: (!config.is_tied())
                .then(|| LinearConfig::new(width, config.vocab_size).with_bias(false).init(device)),
            embedding_scale: if config.is_gemma() { (width as f64).sqrt() } else { 1.0 },
        };
        checkpoint.load(&mut model, dtype, &RENAMES, &["rotary_emb", "lm_head"])?;
        // Gemma stores a norm's gain less one.
        if config.is_gemma() {
            for norm in model.layers.iter_mut().flat_map(Layer::norms).chain([&mut model.norm]) {
                norm.gamma = norm.gamma.clone().map(|gain| gain + 1.0);
            }
        }
        Ok(model)
    }

    /// Adds the packed `tokens` of a step to the cache, with an attention for each layer. Gives the logits of what
    /// follows those in `rows`.
    pub fn forward(
        &self,
        tokens: Tensor<1, Int>,
        rows: Tensor<1, Int>,
        step: &Step,
        attentions: &[Attention],
    ) -> Result<Tensor<2>, CacheError> {
        let embedding = self.embed_tokens.weight.val();
        let mut x = embedding.clone().select(0, tokens) * self.embedding_scale;
        for (number, (layer, attention)) in self.layers.iter().zip(attentions).enumerate() {
            let normed = rms_norm(x.clone(), &layer.input_layernorm);
            x = layer.finish(x, layer.self_attn.forward_cached(normed, step, number, attention)?);
        }
        let last = rms_norm(x.select(0, rows), &self.norm);
        Ok(match &self.lm_head {
            Some(head) => project(head, last),
            None => linear_with(last, embedding.transpose(), None, PRECISION),
        })
    }
}
