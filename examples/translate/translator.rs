//! Greedy decoding of a batch of sentences with T5.

use super::{
    catalogue::{t5_bias, t5_causal_bias},
    checkpoint::Checkpoint,
    t5::{Memory, T5, T5Config},
};
use burn::tensor::{Device, Int, Tensor};
use burn_flash_attention::{Attention, KvCacheConfig, Mask, Packing, Precision};
use std::error::Error;

const PAGE_SIZE: usize = 16;

pub struct Translator {
    model: T5,
    config: T5Config,
    model_device: Device,
    /// The decoder's attentions run where their caches are.
    cache_device: Device,
}

fn ints(values: impl IntoIterator<Item = u32>, device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(values.into_iter().collect::<Vec<_>>().as_slice(), device)
}

impl Translator {
    pub fn load(checkpoint: &Checkpoint, [model_device, cache_device]: [Device; 2]) -> Result<Self, String> {
        let config = T5Config::parse(checkpoint.json("config.json")?)?;
        Ok(Self { model: T5::load(checkpoint, &config, &model_device)?, config, model_device, cache_device })
    }

    /// Up to `count` tokens for each sentence.
    pub fn translate(&self, sentences: &[Vec<u32>], count: usize) -> Result<Vec<Vec<u32>>, Box<dyn Error>> {
        let Self { model, config, model_device, cache_device } = self;
        if let Some(token) = sentences.iter().flatten().find(|&&token| token as usize >= config.vocab_size) {
            return Err(format!("a sentence has token {token}, but the model knows {}", config.vocab_size).into());
        }
        // T5 does not scale its scores. With TF32, a near tie between two tokens could fall the other way than in f32.
        let plain = Attention::new().scale(1.0).precision(Precision::Exact);
        let distance = config.relative_attention_max_distance.unwrap_or(128);
        let encoding = plain.clone().score(t5_bias(model.encoder.bias.weight.val(), distance));
        let table = model.decoder.bias.weight.val().to_device(cache_device);
        let decoding = plain.clone().mask(Mask::causal()).score(t5_causal_bias(table, distance));
        let cache = |pages: usize| {
            let sizes = KvCacheConfig::new(config.decoder_layers(), config.num_heads, config.d_kv, pages.max(1));
            sizes.with_page_size(PAGE_SIZE).init(cache_device)
        };

        let mut encoded = cache(sentences.iter().map(|sentence| sentence.len().div_ceil(PAGE_SIZE)).sum())?;
        let batch: Vec<_> = sentences.iter().map(|sentence| (encoded.open(), sentence.len())).collect();
        let packing = Packing::lengths(ints(sentences.iter().map(|sentence| sentence.len() as u32), model_device));
        let source = encoded.reserve(&batch)?;
        model.encode(ints(sentences.concat(), model_device), &packing, &encoding, &source)?;

        let mut decoded = cache(sentences.len().saturating_mul(count.div_ceil(PAGE_SIZE)))?;
        let sequences: Vec<_> = sentences.iter().map(|_| decoded.open()).collect();
        let mut texts = vec![Vec::new(); sentences.len()];
        for _ in 0..count {
            let running: Vec<usize> =
                (0..texts.len()).filter(|&text| texts[text].last() != Some(&config.eos_token_id)).collect();
            if running.is_empty() {
                break;
            }
            let step = decoded.reserve(&running.iter().map(|&text| (sequences[text], 1)).collect::<Vec<_>>())?;
            // A sentence that has ended stays in the encoder's cache, with no query.
            let offsets = (0..=texts.len()).map(|text| running.partition_point(|&other| other < text) as u32);
            let memory = Memory { step: &source, offsets: ints(offsets, cache_device), attention: &plain };
            let last = running.iter().map(|&text| texts[text].last().copied().unwrap_or(config.decoder_start_token_id));
            let next = model.decode(ints(last, model_device), &step, &decoding, &memory)?.argmax(1).try_into_data()?;
            running.into_iter().zip(next.iter()).for_each(|(text, token)| texts[text].push(token));
        }
        Ok(texts)
    }
}
