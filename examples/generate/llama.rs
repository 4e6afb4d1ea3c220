//! A Llama-family model that decodes through a paged cache.

use super::{checkpoint::Checkpoint, config::LlamaConfig};
use burn::{
    module::Module,
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    tensor::{DType, Device, Int, Tensor, activation::silu},
};
use burn_flash_attention::{
    Attention, CacheError, Step,
    nn::{GroupedQueryAttention, GroupedQueryAttentionConfig},
};

/// From Hugging Face's names to those below.
const RENAMES: [(&str, &str); 6] = [
    (r"^model\.", ""),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("o_proj", "output"),
    (r"mlp\.", ""),
];

#[derive(Module, Debug)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    /// `None` if the embedding serves.
    lm_head: Option<Linear>,
}

#[derive(Module, Debug)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: GroupedQueryAttention,
    post_attention_layernorm: RmsNorm,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Llama {
    pub fn load(checkpoint: &Checkpoint, config: &LlamaConfig, dtype: DType, device: &Device) -> Result<Self, String> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let attention = GroupedQueryAttentionConfig::new(width, config.num_attention_heads, config.key_heads())
            .with_head_size(Some(config.head_size()))
            .with_rope_frequencies(Some(config.rope_frequencies()?))
            .with_qkv_bias(config.attention_bias)
            .with_output_bias(config.attention_bias);
        let norm = || RmsNormConfig::new(width).with_epsilon(config.rms_norm_eps).init(device);
        let linear = |inputs, outputs, bias| LinearConfig::new(inputs, outputs).with_bias(bias).init(device);
        let layer = |_| Layer {
            input_layernorm: norm(),
            self_attn: attention.init(device),
            post_attention_layernorm: norm(),
            gate_proj: linear(width, inner, config.mlp_bias),
            up_proj: linear(width, inner, config.mlp_bias),
            down_proj: linear(inner, width, config.mlp_bias),
        };
        let mut model = Self {
            embed_tokens: EmbeddingConfig::new(config.vocab_size, width).init(device),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            norm: norm(),
            lm_head: (!config.tie_word_embeddings).then(|| linear(width, config.vocab_size, false)),
        };
        checkpoint.load(&mut model, dtype, &RENAMES, &["rotary_emb", "lm_head"])?;
        Ok(model)
    }

    /// Adds the packed `tokens` of a step to the cache. Gives the logits of what follows those in `rows`.
    pub fn forward(
        &self,
        tokens: Tensor<1, Int>,
        rows: Tensor<1, Int>,
        step: &Step,
        attention: &Attention,
    ) -> Result<Tensor<2>, CacheError> {
        let embedding = self.embed_tokens.weight.val();
        let mut x = embedding.clone().select(0, tokens);
        for (number, layer) in self.layers.iter().enumerate() {
            x = x.clone()
                + layer.self_attn.forward_cached(layer.input_layernorm.forward(x), step, number, attention)?;
            let normed = layer.post_attention_layernorm.forward(x.clone());
            x = x + layer
                .down_proj
                .forward(silu(layer.gate_proj.forward(normed.clone())) * layer.up_proj.forward(normed));
        }
        let last = self.norm.forward(x.select(0, rows));
        Ok(match &self.lm_head {
            Some(head) => head.forward(last),
            None => last.matmul(embedding.transpose()),
        })
    }
}
