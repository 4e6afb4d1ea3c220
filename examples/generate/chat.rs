//! A model's chat template.

use super::checkpoint::Checkpoint;
use minijinja::{Environment, Error, ErrorKind, syntax::SyntaxConfig, value::Serde};
use serde_json::{Value, json};

pub struct Template {
    source: String,
    /// The whole of `tokenizer_config.json`.
    settings: Value,
}

impl Template {
    /// `None` if the model has none.
    pub fn load(checkpoint: &Checkpoint) -> Result<Option<Self>, String> {
        let settings: Value = checkpoint.optional_json("tokenizer_config.json")?.unwrap_or_default();
        let source = match settings["chat_template"].as_str() {
            Some(source) => Some(source.into()),
            None => checkpoint.optional_text("chat_template.jinja")?,
        };
        Ok(source.map(|source| Self { source, settings }))
    }

    /// The text up to the start of the answer. It has its special tokens, so encode it without adding any.
    pub fn apply(&self, system: Option<&str>, user: &str) -> Result<String, String> {
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", user)]);
        let messages: Vec<Value> = turns.map(|(role, content)| json!({"role": role, "content": content})).collect();
        let mut context = json!({"messages": messages, "add_generation_prompt": true});
        for name in ["bos_token", "eos_token"] {
            let token = &self.settings[name];
            context[name] = token.as_str().or(token["content"].as_str()).unwrap_or_default().into();
        }
        self.render(context).map_err(|error| format!("cannot apply the model's chat template: {error}"))
    }

    /// With the settings that transformers gives Jinja.
    fn render(&self, context: Value) -> Result<String, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |why: String| Err::<(), _>(Error::new(ErrorKind::InvalidOperation, why)));
        jinja.render_str(&self.source, Serde(context))
    }
}
