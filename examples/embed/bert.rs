//! A BERT model that gives one embedding for each text, as sentence-transformers does.

use super::checkpoint::Checkpoint;
use burn::{
    module::Module,
    nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig},
    tensor::{DType, Device, Int, Tensor, TensorData},
};
use burn_flash_attention::nn::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use serde::Deserialize;
use tokenizers::{Encoding, TruncationParams};

/// From Hugging Face's names to those of Burn's encoder.
const RENAMES: [(&str, &str); 10] = [
    (r"^bert\.", ""),
    (r"^embeddings\.LayerNorm", "norm"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "encoder.layers."),
    (r"attention\.self", "mha"),
    (r"attention\.output\.dense", "mha.output"),
    (r"attention\.output\.LayerNorm", "norm_1"),
    (r"intermediate\.dense", "pwff.linear_inner"),
    (r"output\.dense", "pwff.linear_outer"),
    (r"output\.LayerNorm", "norm_2"),
];

#[derive(Deserialize)]
struct BertConfig {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f64,
}

#[derive(Module, Debug)]
pub struct Bert {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    norm: LayerNorm,
    encoder: TransformerEncoder,
}

impl Bert {
    pub fn load(checkpoint: &Checkpoint, device: &Device) -> Result<Self, String> {
        let json: serde_json::Value = checkpoint.json("config.json")?;
        for (key, wanted) in [("model_type", "bert"), ("hidden_act", "gelu")] {
            if json[key] != wanted {
                return Err(format!("the model's {key} is {}; this example has only {wanted}", json[key]));
            }
        }
        let config: BertConfig =
            serde_json::from_value(json).map_err(|error| format!("cannot use config.json: {error}"))?;
        let width = config.hidden_size;
        let table = |rows| EmbeddingConfig::new(rows, width).init(device);
        let mut model = Self {
            word_embeddings: table(config.vocab_size),
            position_embeddings: table(config.max_position_embeddings),
            token_type_embeddings: table(config.type_vocab_size),
            norm: LayerNormConfig::new(width).with_epsilon(config.layer_norm_eps).init(device),
            encoder: TransformerEncoderConfig::new(
                width,
                config.intermediate_size,
                config.num_attention_heads,
                config.num_hidden_layers,
            )
            .with_layer_norm_eps(config.layer_norm_eps)
            .init(device),
        };
        checkpoint.load(&mut model, DType::F32, &RENAMES, &["position_ids", "pooler.", "cls."])?;
        Ok(model)
    }

    /// Cuts each text to the length that the model was trained for, as sentence-transformers does. A text that was cut has
    /// an overflow.
    pub fn encode(&self, checkpoint: &Checkpoint, texts: Vec<String>) -> Result<Vec<Encoding>, String> {
        let settings: serde_json::Value = checkpoint.optional_json("sentence_bert_config.json")?.unwrap_or_default();
        let trained = settings["max_seq_length"].as_u64().map_or(usize::MAX, |length| length as usize);
        let max_length = trained.min(self.position_embeddings.weight.dims()[0]);
        let (mut tokenizer, truncation) =
            (checkpoint.tokenizer()?, TruncationParams { max_length, ..Default::default() });
        tokenizer.with_truncation(Some(truncation)).map_err(|error| error.to_string())?;
        tokenizer.encode_batch(texts, true).map_err(|error| error.to_string())
    }

    /// The mean over each text's tokens, scaled to length one: `[texts, width]`.
    pub fn embed(&self, texts: &[Vec<u32>], device: &Device) -> Result<Tensor<2>, String> {
        let (length, limit) =
            (texts.iter().map(Vec::len).max().unwrap_or(0), self.position_embeddings.weight.dims()[0]);
        if length > limit {
            return Err(format!("a text has {length} tokens, but the model knows {limit} positions"));
        }
        let padded = || texts.iter().flat_map(|text| (0..length).map(|position| text.get(position).copied()));
        let shape = [texts.len(), length];
        let ids = Tensor::<2, Int>::from_data(
            TensorData::new(padded().map(Option::unwrap_or_default).collect(), shape),
            device,
        );
        let is_padding = Tensor::from_data(TensorData::new(padded().map(|id| id.is_none()).collect(), shape), device);

        let places = self.position_embeddings.weight.val().narrow(0, 0, length)
            + self.token_type_embeddings.weight.val().narrow(0, 0, 1);
        let x = self.norm.forward(self.word_embeddings.forward(ids) + places.unsqueeze());
        let tokens = self.encoder.forward(TransformerEncoderInput::new(x).mask_pad(is_padding.clone()));
        let sums: Tensor<2> = (tokens * is_padding.bool_not().float().unsqueeze_dim(2)).sum_dim(1).squeeze_dim(1);
        Ok(sums.clone() / sums.square().sum_dim(1).sqrt())
    }
}
