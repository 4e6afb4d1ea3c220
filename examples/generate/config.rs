//! The `config.json` of a Llama-like checkpoint.

use super::rope;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    #[serde(rename = "gemma3_text")]
    Gemma3,
}

#[derive(Deserialize, PartialEq)]
enum LayerType {
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "full_attention")]
    Full,
}

/// Where a field may be missing, its default is that of transformers.
#[derive(Deserialize)]
pub struct LlamaConfig {
    #[serde(rename = "model_type")]
    pub family: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    /// One token or several.
    #[serde(default)]
    pub eos_token_id: Value,
    tie_word_embeddings: Option<bool>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    query_pre_attn_scalar: Option<f64>,
    sliding_window: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
    #[serde(default)]
    use_sliding_window: bool,
    max_window_layers: Option<usize>,
    sliding_window_pattern: Option<usize>,
    rope_theta: Option<f64>,
    rope_local_base_freq: Option<f64>,
    #[serde(default)]
    rope_scaling: Value,
    #[serde(default)]
    rope_parameters: Value,
}

impl LlamaConfig {
    /// Refuses a model that this example would compute wrongly.
    pub fn parse(json: Value) -> Result<Self, String> {
        if Family::deserialize(&json["model_type"]).is_err() {
            let kind = json["model_type"].as_str().unwrap_or("unnamed");
            return Err(format!(
                "the model is of type {kind}; this example runs llama, mistral, qwen2, qwen3 and gemma3_text"
            ));
        }
        let config = Self::deserialize(&json).map_err(|error| format!("cannot use config.json: {error}"))?;
        let (key, known) =
            if config.is_gemma() { ("hidden_activation", "gelu_pytorch_tanh") } else { ("hidden_act", "silu") };
        if let Some(other) = json[key].as_str().filter(|&activation| activation != known) {
            return Err(format!("the model's activation is {other}; for its family this example has only {known}"));
        }
        let unknown = ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"];
        if let Some(key) = unknown.into_iter().find(|&key| !json[key].is_null() && json[key] != false) {
            return Err(format!("the model sets `{key}`, which this example lacks"));
        }
        match config.layer_types.as_ref().map(Vec::len).filter(|&count| count != config.num_hidden_layers) {
            Some(count) => Err(format!("the model has {} layers, but {count} `layer_types`", config.num_hidden_layers)),
            None => Ok(config),
        }
    }

    pub fn is_gemma(&self) -> bool {
        self.family == Family::Gemma3
    }

    pub fn is_tied(&self) -> bool {
        self.tie_word_embeddings.unwrap_or(self.is_gemma())
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(match self.family {
            Family::Qwen3 => 128,
            Family::Gemma3 => 256,
            _ => self.hidden_size / self.num_attention_heads.max(1),
        })
    }

    pub fn scale(&self) -> f64 {
        let divisor =
            if self.is_gemma() { self.query_pre_attn_scalar.unwrap_or(256.0) } else { self.head_size() as f64 };
        divisor.powf(-0.5)
    }

    /// How many keys a query of this layer sees, if not all.
    pub fn window(&self, layer: usize) -> Option<usize> {
        let listed = self.layer_types.as_ref().map(|types| types[layer] == LayerType::Sliding);
        self.sliding_window.filter(|_| match self.family {
            Family::Llama => false,
            Family::Mistral => true,
            Family::Qwen2 | Family::Qwen3 => {
                self.use_sliding_window && listed.unwrap_or(layer >= self.max_window_layers.unwrap_or(28))
            }
            Family::Gemma3 => listed.unwrap_or(!(layer + 1).is_multiple_of(self.sliding_window_pattern.unwrap_or(6))),
        })
    }

    /// Gemma's windowed layers have positions of their own, which `rope_scaling` does not scale.
    pub fn rope_frequencies(&self, layer: usize) -> Result<Vec<f64>, String> {
        let new = &self.rope_parameters;
        let old_or = |new| if self.rope_scaling.is_null() { new } else { &self.rope_scaling };
        let (settings, theta) = match (self.is_gemma(), self.window(layer)) {
            (true, Some(_)) => (&new["sliding_attention"], self.rope_local_base_freq.unwrap_or(1e4)),
            (true, None) => (old_or(&new["full_attention"]), self.rope_theta.unwrap_or(1e6)),
            (false, _) => (old_or(new), self.rope_theta.unwrap_or(1e4)),
        };
        rope::frequencies(settings, theta, self.head_size())
    }
}
