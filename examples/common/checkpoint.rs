//! A Hugging Face checkpoint, from the hub or from a folder.

#![allow(dead_code)] // each program that includes this file needs a part of it

use burn::{
    module::Module,
    store::{FloatCastAdapter, KeyRemapper, ModuleAdapter, ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore},
    tensor::DType,
};
use hf_hub::{
    Cache,
    api::sync::{ApiBuilder, ApiError, ApiRepo},
};
use serde::{Deserialize, de::DeserializeOwned};
use std::{
    collections::{BTreeSet, HashMap},
    error::Error,
    fs, io,
    path::{Path, PathBuf},
};
use tokenizers::Tokenizer;

pub enum Checkpoint {
    Folder(PathBuf),
    Hub { name: String, repository: Box<ApiRepo> },
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: HashMap<String, String>,
}

impl Checkpoint {
    /// `name` is a folder, or else a model on the hub. Downloads go to Hugging Face's usual cache.
    pub fn open(name: &str) -> Result<Self, String> {
        if Path::new(name).is_dir() {
            return Ok(Self::Folder(name.into()));
        }
        if name.starts_with(['.', '/']) {
            return Err(format!("there is no folder {name}"));
        }
        let api = ApiBuilder::from_env().build().map_err(|error| format!("cannot reach Hugging Face: {error}"))?;
        Ok(Self::Hub { name: name.into(), repository: Box::new(api.model(name.into())) })
    }

    fn file(&self, file: &str) -> Result<PathBuf, String> {
        match self {
            Self::Folder(folder) => Some(folder.join(file))
                .filter(|path| path.is_file())
                .ok_or(format!("{} has no {file}", folder.display())),
            Self::Hub { name, repository } => match repository.get(file) {
                Err(ApiError::MissingHeader(_)) => download_plainly(&repository.url(file), &Path::new(name).join(file)),
                outcome => outcome.map_err(Into::into),
            }
            .map_err(|error| format!("cannot get {file} of {name}: {error}")),
        }
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T, String> {
        parse(file, &read(&self.file(file)?)?)
    }

    /// `None` if the model lacks the file.
    pub fn optional_text(&self, file: &str) -> Result<Option<String>, String> {
        self.file(file).ok().map(|path| read(&path)).transpose()
    }

    pub fn optional_json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, String> {
        self.optional_text(file)?.map(|text| parse(file, &text)).transpose()
    }

    /// It neither pads nor truncates, whatever its file says.
    pub fn tokenizer(&self) -> Result<Tokenizer, String> {
        let unusable = |error| format!("cannot use tokenizer.json: {error}");
        let mut tokenizer = Tokenizer::from_file(self.file("tokenizer.json")?).map_err(unusable)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
        Ok(tokenizer)
    }

    fn shards(&self) -> Result<Vec<PathBuf>, String> {
        self.file("model.safetensors").map(|whole| vec![whole]).or_else(|no_whole| {
            let index: ShardIndex = self.json("model.safetensors.index.json").map_err(|_| no_whole)?;
            let of_this_model = |shard: &String| match Path::new(shard).file_name() == Some(shard.as_ref()) {
                true => self.file(shard),
                false => Err(format!("the index of weights names {shard}, which is not beside it")),
            };
            index.weight_map.values().collect::<BTreeSet<_>>().into_iter().map(of_this_model).collect()
        })
    }

    /// Loads every weight of `module`, as `dtype`. `renames` are regular expressions and their replacements,
    /// from the checkpoint's names to the module's. A weight for which the module has no place is an error,
    /// unless its name holds one of `unneeded`.
    pub fn load(
        &self,
        module: &mut impl Module,
        dtype: DType,
        renames: &[(&str, &str)],
        unneeded: &[&str],
    ) -> Result<(), String> {
        let remapper = KeyRemapper::from_pattern_iter(renames.iter().copied()).map_err(|error| error.to_string())?;
        let mut missing: Option<BTreeSet<String>> = None;
        for shard in self.shards()? {
            let mut store = SafetensorsStore::from_file(&shard)
                .remap(remapper.clone())
                .with_from_adapter(PyTorchToBurnAdapter.chain(FloatCastAdapter::to(dtype)))
                .allow_partial(true);
            let result =
                module.load_from(&mut store).map_err(|error| format!("cannot load {}: {error}", shard.display()))?;
            let is_spare = |name: &&String| {
                !result.applied.contains(&burns_name(name)) && !unneeded.iter().any(|part| name.contains(part))
            };
            if let Some(name) = result.unused.iter().find(is_spare) {
                return Err(format!("the checkpoint has a weight {name}, for which this model has no place"));
            }
            let absent = result.missing.into_iter().map(|(name, _)| name);
            missing =
                Some(absent.filter(|name| missing.as_ref().is_none_or(|earlier| earlier.contains(name))).collect());
        }
        match missing.unwrap_or_default().first() {
            Some(name) => Err(format!("the checkpoint has no weight for {name}")),
            None => Ok(()),
        }
    }
}

fn read(path: &Path) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn parse<T: DeserializeOwned>(file: &str, text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|error| format!("cannot use {file}: {error}"))
}

pub fn encode(tokenizer: &Tokenizer, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>, String> {
    let encoding = tokenizer.encode(text, adds_special_tokens).map_err(|error| error.to_string())?;
    Ok(encoding.get_ids().into())
}

/// For a mirror of the hub that leaves out the headers by which hf-hub files a download.
fn download_plainly(url: &str, name: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let path = Cache::from_env().path().with_file_name("mirrored").join(name);
    if !path.exists() {
        let folder = path.parent().expect("the path ends in a file's name");
        fs::create_dir_all(folder)?;
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(&mut ureq::builder().try_proxy_from_env(true).build().get(url).call()?.into_reader(), &mut partial)?;
        partial.persist(&path)?;
    }
    Ok(path)
}

/// What Burn calls a weight of a normalisation. It loads such a weight and yet reports it as unused.
fn burns_name(name: &str) -> String {
    name.replace(".weight", ".gamma").replace(".bias", ".beta")
}
