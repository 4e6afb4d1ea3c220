//! The rotary positions in a `config.json`, as old and new files spell them.

use serde::Deserialize;
use serde_json::Value;
use std::f64::consts::TAU;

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

/// The angle by which each pair of a head's channels turns for each position. `settings` may be null, and may have a
/// `theta` of their own.
pub fn frequencies(settings: &Value, theta: f64, head_size: usize) -> Result<Vec<f64>, String> {
    let rope = Option::<Rope>::deserialize(settings).map_err(|error| format!("cannot use config.json: {error}"))?;
    let rope = rope.unwrap_or_default();
    let theta = rope.rope_theta.unwrap_or(theta);
    let plain = (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_size as f64));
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
