//! A layer and a decoding step at the sizes of Llama 3.

use crate::{Outcome, Step};
use burn::{
    nn::{Linear, LinearConfig, RmsNorm, RmsNormConfig},
    tensor::{DType, Device, Distribution, Int, Tensor, activation::silu, capture},
};
use burn_flash_attention::{
    Attention, KvCacheConfig, Mask, Precision, linear,
    nn::{GroupedQueryAttention, GroupedQueryAttentionConfig},
    rms_norm,
};

const NORMAL: Distribution = Distribution::Normal(0.0, 1.0);

/// Both passes of one attention layer of Llama 3 8B, on 2 x 4,096 tokens.
pub fn layer(precision: Option<Precision>, device: &Device) -> Step {
    let module =
        GroupedQueryAttentionConfig::new(4096, 32, 8).with_precision(precision).init(&device.clone().autodiff());
    let (x, causal) = (Tensor::<3>::random([2, 4096, 4096], NORMAL, device), Attention::new().mask(Mask::causal()));
    // Fusion skips work whose results are dropped.
    let mut kept = Vec::new();
    Box::new(move || {
        kept.clear();
        kept.push(module.forward(x.clone().autodiff().require_grad(), &causal).sum().backward());
        Ok(())
    })
}

struct Block {
    norms: [RmsNorm; 2],
    attention: GroupedQueryAttention,
    /// The gate, and the projections up and down.
    feed_forward: [Linear; 3],
}

/// One token for each of `batch` sequences of 1,024, at the size of Llama 3.2 1B. If it `is_recorded` in a graph, a
/// step includes refilling the cache's tables.
pub fn decoder(batch: usize, is_recorded: bool, device: &Device) -> Outcome<Step> {
    let block = |_| Block {
        norms: [(); 2].map(|()| RmsNormConfig::new(2048).init(device)),
        attention: GroupedQueryAttentionConfig::new(2048, 32, 8).init(device),
        feed_forward: [(2048, 8192), (2048, 8192), (8192, 2048)]
            .map(|(from, to)| LinearConfig::new(from, to).with_bias(false).init(device)),
    };
    let blocks: Vec<_> = (0..16).map(block).collect();
    let embedding = Tensor::<2>::random([128_256, 2048], NORMAL, device) * 0.02;
    let mut cache =
        KvCacheConfig::new(16, 8, 64, batch * 80).with_max_length(Some(1280)).with_dtype(DType::BF16).init(device)?;
    let sequences: Vec<_> = (0..batch).map(|_| cache.open()).collect();
    let [prompts, next]: [Vec<_>; 2] =
        [1024, 1].map(|tokens| sequences.iter().map(|&sequence| (sequence, tokens)).collect());
    let (prompt, keys) = (cache.reserve(&prompts)?, Tensor::<3>::random([batch * 1024, 8, 64], NORMAL, device));
    (0..16).try_for_each(|layer| prompt.write(layer, keys.clone(), keys.clone()))?;

    let (tokens, causal) = (Tensor::<1, Int>::zeros([batch], device), Attention::new().mask(Mask::causal()));
    let step = cache.reserve(&next)?;
    let own = step.clone();
    let forward = move || {
        let mut x = embedding.clone().select(0, tokens.clone());
        for (number, Block { norms, attention, feed_forward }) in blocks.iter().enumerate() {
            x = x.clone()
                + attention.forward_cached(rms_norm(x, &norms[0]), &own, number, &causal).expect("the step is live");
            let (normed, [gate, up, down]) =
                (rms_norm(x.clone(), &norms[1]), feed_forward.each_ref().map(|layer| layer.weight.val()));
            x = x + linear(silu(linear(normed.clone(), gate, None)) * linear(normed, up, None), down, None);
        }
        linear(rms_norm(x, &blocks[0].norms[0]), embedding.clone().transpose(), None).argmax(1)
    };
    if !is_recorded {
        return Ok(Box::new(move || {
            forward().into_data();
            Ok(())
        }));
    }
    let mut graph = capture(device, forward);
    if !graph.is_hardware() {
        return Err("the step could not be recorded".into());
    }
    Ok(Box::new(move || {
        // SAFETY: the graph owns its tensors, and only this thread refills them.
        unsafe { graph.replay() };
        Ok(cache.reserve_into(&step, &next)?)
    }))
}
