//! Configs and records that earlier releases wrote. Those of format 1 are from commit a717a8d, and so are their outputs.

use crate::harness::{Array, Target, assert_models_agree};
use burn::{
    config::Config,
    module::Module,
    store::ModuleRecord,
    tensor::{Bytes, DType},
};
use burn_flash_attention::{
    Attention, KvCacheConfig, Mask,
    nn::{
        GroupedQueryAttentionConfig, MhaInput, MultiHeadAttentionConfig, TransformerEncoderConfig,
        TransformerEncoderInput,
    },
};
use std::collections::HashMap;

tests! {
    Host: format_1_gives_the_same_outputs;
}

macro_rules! load {
    ($config:ty, $name:literal, $device:expr) => {{
        let config = <$config>::load_binary(include_bytes!(concat!("../data/format_1/", $name, ".json"))).unwrap();
        let record = include_bytes!(concat!("../data/format_1/", $name, ".bpk")).to_vec();
        config.init($device).load_record(ModuleRecord::from_bytes(Bytes::from_bytes_vec(record)).unwrap())
    }};
}

fn format_1_gives_the_same_outputs(target: &Target) {
    let device = &target.plain_device();
    let values: HashMap<String, Vec<f64>> =
        serde_json::from_str(include_str!("../data/format_1/outputs.json")).unwrap();
    let array = |name: &str| Array { shape: vec![1, 5, 8], values: values[name].clone() };
    let (x, causal) = (array("input").tensor::<3>(device, DType::F32), Attention::new().mask(Mask::causal()));

    let grouped = load!(GroupedQueryAttentionConfig, "grouped_query", device);
    let mut cache =
        KvCacheConfig::load_binary(include_bytes!("../data/format_1/cache.json")).unwrap().init(device).unwrap();
    let prompt = [(cache.open(), 5)];
    let served =
        grouped.forward_cached(x.clone().squeeze_dim(0), &cache.reserve(&prompt).unwrap(), 0, &causal).unwrap();
    let outputs = [
        ("grouped_query", served.unsqueeze()),
        ("grouped_query", grouped.forward(x.clone(), &causal)),
        (
            "multi_head",
            load!(MultiHeadAttentionConfig, "multi_head", device).forward(MhaInput::self_attn(x.clone())).context,
        ),
        ("encoder", load!(TransformerEncoderConfig, "encoder", device).forward(TransformerEncoderInput::new(x))),
    ];
    outputs.into_iter().for_each(|(name, got)| assert_models_agree(target, &Array::of(got), &array(name)));
}
