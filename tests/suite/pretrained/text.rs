//! What `generate` does around its model: templates, sampling and printing.

use super::{chat::Template, checkpoint::Checkpoint, printer::Printer, sampler::Sampler};
use crate::harness::Target;
use burn::tensor::Tensor;
use serde_json::json;
use std::fs;
use tokenizers::Tokenizer;

tests! {
    Host: templates, draws_follow_the_weights, texts_stream_in_order;
}

fn templates(_: &Target) {
    let folder = tempfile::tempdir().unwrap();
    let load = || Template::load(&Checkpoint::Folder(folder.path().into()));
    assert!(load().unwrap().is_none());
    let source = "{{ bos_token }}{% for turn in messages %}
    {% if turn.role.startswith('sys') %}{{ raise_exception('no system turns') }}{% endif %}
[{{ turn.content.strip() }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}";
    let settings = json!({"bos_token": {"content": "<s>"}});
    fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    let template = load().unwrap().unwrap();
    assert_eq!(template.apply(None, " a < b ").unwrap(), "<s>[a < b]>");
    assert!(template.apply(Some("Be brief."), "Hi").unwrap_err().contains("no system turns"));
    fs::write(folder.path().join("tokenizer_config.json"), "{").unwrap();
    assert!(load().err().unwrap().contains("cannot use tokenizer_config.json"));
}

/// At this temperature the tokens have 0.1, 0.6 and 0.3.
fn draws_follow_the_weights(target: &Target) {
    let logits = |row: [f32; 3]| Tensor::<2>::from_data([row], &target.device).repeat_dim(0, 4000);
    let draw =
        |top_p, seed| Sampler::new(2.0, top_p, seed).unwrap().draw(logits([1.0, 36.0, 9.0].map(f32::ln))).unwrap();
    for (top_p, expected) in [(1.0, [0.1, 0.6, 0.3]), (0.7, [0.0, 2.0 / 3.0, 1.0 / 3.0]), (0.01, [0.0, 1.0, 0.0])] {
        let drawn = draw(top_p, 1);
        for (token, expected) in (0..).zip(expected) {
            let share = drawn.iter().filter(|&&own| own == token).count() as f64 / 4000.0;
            assert!((share - expected).abs() <= 0.15 * expected, "token {token} has {share}, not {expected}");
        }
    }
    assert!(draw(1.0, 1) == draw(1.0, 1) && draw(1.0, 1) != draw(1.0, 2));
    assert!(
        [(0.0, 1.0), (f64::NAN, 1.0), (1.0, 0.0), (1.0, 1.5)]
            .iter()
            .all(|&(heat, p)| Sampler::new(heat, p, 0).is_err())
    );
    assert!(Sampler::new(1.0, 1.0, 0).unwrap().draw(logits([0.0, f32::NAN, 0.0])).is_err());
}

/// Tokens 1 and 2 are the bytes of one character.
fn texts_stream_in_order(_: &Target) {
    let vocabulary = json!({"a": 0, "<0xC3>": 1, "<0xA9>": 2, ".": 3});
    let decoder = json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]});
    let file = json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "decoder": decoder});
    let tokenizer: Tokenizer = file.to_string().parse().unwrap();
    let steps = [[vec![1], vec![3]], [vec![1, 2], vec![3]], [vec![1, 2, 3], vec![3]]];
    for (count, expected) in [(1, "a"), (2, "aé"), (3, "aé.\n[1, 2, 3]\n\naa.\n[3]\n\n")] {
        let mut out = Vec::new();
        let mut printer = Printer::new(&tokenizer, vec![vec![0], vec![0, 0]], true, &mut out);
        steps[..count].iter().for_each(|texts| printer.update(texts, |text| text.ends_with(&[3])).unwrap());
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
