//! The `config.json` of a Llama-family checkpoint.

use serde::Deserialize;
use std::f64::consts::TAU;

#[derive(Deserialize)]
#[serde(untagged)]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Rope {
    rope_type: Option<String>,
    /// What older files call `rope_type`.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

#[derive(Deserialize)]
pub struct LlamaConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    hidden_act: String,
    model_type: String,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    sliding_window: Option<usize>,
    eos_token_id: Option<Tokens>,
    rope_theta: Option<f64>,
    #[serde(alias = "rope_parameters")]
    rope_scaling: Option<Rope>,
}

impl LlamaConfig {
    /// Refuses a model that this example would compute wrongly.
    pub fn parse(json: serde_json::Value) -> Result<Self, String> {
        let kind = json["model_type"].as_str().unwrap_or("unnamed");
        if !["llama", "mistral"].contains(&kind) {
            return Err(format!("the model is of type {kind}; this example runs llama and mistral"));
        }
        let config: Self = serde_json::from_value(json).map_err(|error| format!("cannot use config.json: {error}"))?;
        match config.hidden_act.as_str() {
            "silu" => Ok(config),
            other => Err(format!("the model's activation is {other}; this example has only silu")),
        }
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    /// How many keys a query sees, if not all.
    pub fn window(&self) -> Option<usize> {
        self.sliding_window.filter(|_| self.model_type == "mistral")
    }

    pub fn ends_text(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(Tokens::One(end)) => token == *end,
            Some(Tokens::Several(ends)) => ends.contains(&token),
            None => false,
        }
    }

    /// The angle by which each pair of a head's channels turns for each position.
    pub fn rope_frequencies(&self) -> Result<Vec<f64>, String> {
        let none = Rope::default();
        let (rope, size) = (self.rope_scaling.as_ref().unwrap_or(&none), self.head_size());
        let theta = rope.rope_theta.or(self.rope_theta).unwrap_or(10000.0);
        let plain = (0..size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / size as f64));
        let kind = rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default");
        match (kind, rope.factor, rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings) {
            ("default", ..) => Ok(plain.collect()),
            ("linear", Some(factor), ..) => Ok(plain.map(|frequency| frequency / factor).collect()),
            // Pairs that turned often in the first context stay as they are, and the slow ones are slowed.
            ("llama3", Some(factor), Some(low), Some(high), Some(context)) => Ok(plain
                .map(|frequency| {
                    let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    frequency * (kept + (1.0 - kept) / factor)
                })
                .collect()),
            _ => Err(format!(
                "the model scales its rotary positions by `{kind}`; this example has `linear` and `llama3`, with all their settings"
            )),
        }
    }
}
