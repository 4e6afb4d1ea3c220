//! From a CubeCL kernel to what the driver loads.

use super::{
    driver::Device,
    image::Image,
    library::candidates,
    nvrtc::{Nvrtc, Output},
    settings::Settings,
};
use crate::launch::{
    kernel::{Manner, OwnKernel},
    setup_error::SetupError,
    target::Target,
};
use cubecl_common::hash::StableHasher;
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler},
    target::Cuda,
};
use cubecl_runtime::compiler::Compiler as _;
use std::{fs, path::Path, time::Instant};

/// What a cube can have on an RTX 3090, 4090 or 5090.
const RTX_SHARED_MEMORY: usize = 99 << 10;

/// What goes before the source of a kernel, and the directive that its PTX must then have. ptxas ignores `setmaxnreg`
/// unless the launch bounds name a number of cubes, which CubeCL's do not. Nor does it write a cluster's size.
fn prelude(manner: Manner) -> (String, &'static str) {
    let (cluster, directive) = match manner {
        Manner::Alone => ("", ".minnctapersm 1"),
        Manner::Paired => (", cluster_dims(2, 1, 1)", ".reqnctapercluster 2"),
        _ => return Default::default(),
    };
    let bounds = format!("__attribute__((launch_bounds(units, 1){cluster}))");
    (format!("#undef __launch_bounds__\n#define __launch_bounds__(units) {bounds}\n"), directive)
}

/// NVRTC, set up for one card.
pub(super) struct Compiler {
    nvrtc: Nvrtc,
    pub target: Target,
    options: Vec<String>,
    /// All that a kernel's code depends on, apart from the kernel.
    identity: u128,
    settings: Settings,
}

impl Compiler {
    /// With the first NVRTC that can serve `device`.
    pub fn new(device: &Device, settings: Settings) -> Result<Self, SetupError> {
        let capability = if settings.is_compute_80 { device.capability.min(80) } else { device.capability };
        let mut rejected = String::new();
        for path in candidates("nvrtc", "0_0") {
            match examine(&path, device, capability) {
                Ok(Some((nvrtc, known, build))) => return Ok(Self::with(nvrtc, known, &build, device, settings)),
                Ok(None) => {}
                Err(reason) => rejected += &format!(" ({} will not do: {reason})", path.display()),
            }
        }
        Err(SetupError::Nvrtc { rejected, major: if device.capability < 75 { 12 } else { device.driver.0.min(13) } })
    }

    /// `capability` is the newest that both the card and the compiler know.
    fn with(nvrtc: Nvrtc, capability: u32, build: &[u8], device: &Device, settings: Settings) -> Self {
        // A cubin loads under any driver of its major version, where PTX needs one as new as the compiler.
        let is_cubin = capability == device.capability && !settings.is_compute_80;
        let architecture = match capability {
            90 if is_cubin => "sm_90a".to_owned(),
            _ if is_cubin => format!("sm_{capability}"),
            _ => format!("compute_{capability}"),
        };
        let mut options = vec![format!("--gpu-architecture={architecture}")];
        // It spares each kernel the parsing of built-ins that none uses.
        options.extend((nvrtc.version >= (12, 4)).then(|| "--minimal".to_owned()));
        // From this version on NVRTC would keep a second copy in the driver's cache.
        options.extend((nvrtc.version >= (12, 9)).then(|| "--no-cache".to_owned()));
        options.extend((settings.dump.is_some() && is_cubin).then(|| "--ptxas-options=--verbose".to_owned()));
        let target = Target {
            capability,
            // Its backward pass adds vectors atomically, which CUDA 12.0 cannot assemble.
            has_hopper: capability == 90 && is_cubin && nvrtc.version >= (12, 1),
            must_read_products: ((12, 7)..(13, 0)).contains(&nvrtc.version),
            // Older drivers cannot record such a launch in a graph.
            has_dependent_launch: capability >= 90 && device.driver >= (12, 3),
            most_shared_memory: if settings.is_compute_80 { RTX_SHARED_MEMORY } else { usize::MAX },
        };
        let identity =
            StableHasher::hash_one(&(env!("KERNEL_SOURCE_HASH"), build, &options, target, device.capability));
        Self { nvrtc, target, options, identity, settings }
    }

    /// Reads `kernel` from the disk cache, or compiles it and leaves it there.
    pub fn image(&self, kernel: &dyn OwnKernel) -> Result<Image, String> {
        let (key, cache) = (StableHasher::hash_one(&(self.identity, kernel.digest())), self.settings.cache.as_ref());
        let kept = cache.filter(|_| self.settings.dump.is_none()).and_then(|cache| cache.load(key));
        if let Some(image) = kept.and_then(Image::from_bytes) {
            return Ok(image);
        }
        let image = self.compile(key, kernel)?;
        cache.inspect(|cache| cache.store(key, &image.to_bytes()));
        Ok(image)
    }

    fn compile(&self, key: u128, kernel: &dyn OwnKernel) -> Result<Image, String> {
        let start = Instant::now();
        let mut options = CompilationOptions::default();
        options.supports_features.grid_constants = true;
        // Without it, a position in a cluster would silently be 0.
        options.supports_features.clusters = self.target.capability >= 90;
        let transpiled = CppCompiler::<Cuda>::default().compile(kernel.define(), &options);
        let transpiled = transpiled.map_err(|error| error.to_string())?;
        let (prelude, directive) = prelude(kernel.manner());
        let (source, transpiling) = (prelude + &transpiled.source, start.elapsed());

        let output = self.nvrtc.compile(&source, &self.options);
        log::debug!(
            "compiled {} in {:.2?}, of which {transpiling:.2?} went to transpiling",
            kernel.name(),
            start.elapsed()
        );
        if let Some(folder) = &self.settings.dump {
            dump(&folder.join(format!("{}-{:08x}", kernel.name(), key as u32)), &source, &output)
                .map_err(|error| format!("it cannot be dumped in {}: {error}", folder.display()))?;
        }
        let Output { cubin, ptx, .. } = output?;
        if !String::from_utf8_lossy(&ptx).contains(directive) {
            return Err(format!("it lacks `{directive}`; CubeCL may have changed how it writes launch bounds"));
        }
        Ok(Image {
            code: if cubin.is_empty() { ptx } else { cubin },
            shared_bytes: transpiled.shared_memory_size as u32,
        })
    }
}

/// The NVRTC at `path`, if there is one; the newest capability up to `wanted` that it knows; and a text that
/// names its build.
fn examine(path: &Path, device: &Device, wanted: u32) -> Result<Option<(Nvrtc, u32, Vec<u8>)>, String> {
    let Some(nvrtc) = Nvrtc::open(path)? else { return Ok(None) };
    let ((major, minor), (driver_major, driver_minor)) = (nvrtc.version, device.driver);
    if !nvrtc.is_known() {
        return Err(format!("CUDA {major}.{minor} is too old"));
    }
    if major > driver_major {
        return Err(format!("it is from CUDA {major}.{minor}, and the driver from {driver_major}.{driver_minor}"));
    }
    let known = nvrtc.capabilities()?.into_iter().filter(|&known| known <= wanted).max();
    let known = known.ok_or_else(|| format!("CUDA {major}.{minor} has dropped this card"))?;
    // Only the heading of its PTX tells one patch release from the next. This also shows that it is complete.
    let build = nvrtc.compile("", &[format!("--gpu-architecture=compute_{known}")])?.ptx;
    Ok(Some((nvrtc, known, build)))
}

fn dump(stem: &Path, source: &str, output: &Result<Output, String>) -> std::io::Result<()> {
    stem.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(stem.with_extension("cu"), source)?;
    let Ok(Output { ptx, log, .. }) = output else { return Ok(()) };
    fs::write(stem.with_extension("ptx"), ptx.strip_suffix(&[0]).unwrap_or(ptx))?;
    fs::write(stem.with_extension("log"), log)
}
