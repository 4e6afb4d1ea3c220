//! The kernels of a call on tensor cores. Both engines save the same for backward, so each pass takes the one that suits it.

use super::folding::Folded;
use crate::{
    algorithm::Targets,
    engine::{
        BackwardKind, BackwardTensors, BackwardTiles, BiasGradient, DecodeTiles, ForwardTiles, Operands, Pass, SHORT,
        Unfit, WIDEST_WHOLE_HEAD, WarpBackward, WarpTiles, WideTiles, fitted, packed_rows,
    },
    geometry::{Job, Tier, Tiling},
    problem::{Arrangement, Hardware, Lengths, Precision, Problem},
    rule::Rule,
};
use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum ForwardKernel {
    Hopper(ForwardTiles),
    Ampere(WarpTiles),
    Decode(DecodeTiles),
    Wide(WideTiles),
}

/// In the order of their launches. The first owns keys.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum BackwardKernels {
    Hopper(Vec<BackwardTiles>),
    Ampere(Vec<WarpBackward>),
    Wide(Vec<WideTiles>),
    /// A cache has no backward pass, and neither do eight bits, nor a call without gradients that has no room for one.
    None,
}

impl BackwardKernels {
    /// Those that are `planned`, which need not fit if they will not run. Under batch invariance they must, so that
    /// inference takes the engine that training does.
    fn if_needed(planned: Result<Self, Unfit>, problem: &Problem) -> Result<Self, Unfit> {
        if problem.has_backward || problem.is_batch_invariant { planned } else { Ok(planned.unwrap_or(Self::None)) }
    }
}

/// The kernels for the [short](Tier::Short) sequences of a pack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct ShortKernels {
    tokens: usize,
    forward: WarpTiles,
    /// Its tiles cannot be split among the heads of a group, so it needs more sequences than the forward kernel does.
    backward: Option<WarpBackward>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct TensorCores {
    forward: ForwardKernel,
    backward: BackwardKernels,
    /// The backward kernels are those of the [`Folded`] call.
    is_folded: bool,
    short: Option<ShortKernels>,
    /// It runs if the bias is learned.
    bias: Option<BiasGradient>,
}

/// Which passes take the Hopper engine. The others take the Ampere engine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum OnHopper {
    Both,
    /// Those whose Hopper tiles would not be mostly padding.
    WhereFaster,
    /// None can.
    Unfit,
    /// None may. As with `Both`, a small call then takes the kernels that a large one would.
    Neither,
}

impl OnHopper {
    fn is_forced(self) -> bool {
        matches!(self, Self::Both | Self::Neither)
    }

    fn forward(self, problem: &Problem, rule: &Rule, hardware: &Hardware) -> bool {
        let (rows, keys) = (WarpTiles::rows_needed(problem), problem.keys);
        // An Ampere kernel starts sooner, which decides if its tiles are all in one wave.
        let is_one_wave = problem.sequences() * problem.heads * problem.typical().queries.div_ceil(SHORT)
            <= 2 * hardware.multiprocessors;
        let has_few_keys = keys <= SHORT || (keys <= 2 * SHORT && is_one_wave);
        let is_one_tile = packed_rows(problem, 16) <= 2 * SHORT && keys > 8 * SHORT;
        let has_few_rows = (rows <= SHORT / 2 || DecodeTiles::suit(problem, rule, hardware))
            && !(is_one_tile && DecodeTiles::rereads_much(problem, rule, hardware));
        let is_small = has_few_keys
            || problem.as_small_pack(hardware).is_some()
            || has_few_rows
            || (rows <= SHORT && keys <= 4 * SHORT)
            || problem.fixed_step().is_some();
        self == Self::Both || (self == Self::WhereFaster && !is_small)
    }

    fn backward(self, problem: &Problem, hardware: &Hardware) -> bool {
        let is_one_tile =
            problem.is_dense() && problem.keys <= 2 * SHORT && problem.head_size + problem.value_size <= 256;
        // Hopper's accumulator for dQ is at least 64 wide, and with few keys its traffic counts.
        let few_keys = if problem.is_dense() { 4 * SHORT } else { 16 * SHORT };
        let is_narrow = problem.widest_head() <= 32 && problem.typical().keys <= few_keys;
        let is_short =
            problem.keys <= SHORT || problem.queries <= SHORT / 2 || problem.as_small_pack(hardware).is_some();
        let is_small = is_one_tile || is_narrow || is_short;
        self == Self::Both || (self == Self::WhereFaster && !is_small)
    }
}

impl ShortKernels {
    /// If a pack seems to have so many short sequences that they are worth launches of their own.
    fn new(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Option<Self> {
        let Lengths { sequences, queries, keys } = problem.typical();
        let (mean, is_packed) = (queries.max(keys), matches!(problem.arrangement, Arrangement::Packed(_)));
        let is_few =
            sequences * problem.heads < 2 * hardware.multiprocessors || problem.as_small_pack(hardware).is_some();
        if !is_packed || mean > 3 * SHORT / 4 || is_few {
            return None;
        }
        let tokens = fitted(2 * mean);
        let short = &Problem { queries: tokens, longest_queries: tokens, keys: tokens, ..*problem };
        let backward = WarpBackward::unsplit(short, rule, hardware, BackwardKind::OneTile).ok()?;
        let backward = (sequences * problem.key_heads >= hardware.multiprocessors).then_some(backward);
        Some(Self { tokens, forward: WarpTiles::unpacked(short, rule, hardware).ok()?, backward })
    }
}

impl TensorCores {
    pub fn new(problem: &Problem, rule: &Rule, hardware: &Hardware, hopper: OnHopper) -> Result<Self, Unfit> {
        if problem.precision == Precision::Fp8 {
            let tiles = if hopper == OnHopper::Both {
                ForwardTiles::new(problem, rule, hardware)
            } else {
                Err(Unfit::Fp8Engine)
            };
            return Ok(Self {
                forward: ForwardKernel::Hopper(tiles?),
                backward: BackwardKernels::None,
                is_folded: false,
                short: None,
                bias: None,
            });
        }
        if problem.widest_head() > WIDEST_WHOLE_HEAD {
            return Self::wide(problem, rule, hardware, matches!(hopper, OnHopper::Both | OnHopper::WhereFaster));
        }
        let sized = &problem.for_forward();
        let is_small = !hopper.is_forced()
            && DecodeTiles::suit_small_call(sized, rule, hardware)
            && DecodeTiles::new(sized, rule, hardware).is_ok();
        let forward = match !is_small && hopper.forward(sized, rule, hardware) {
            true => ForwardKernel::Hopper(ForwardTiles::new(sized, rule, hardware)?),
            false if is_small || DecodeTiles::suit(sized, rule, hardware) => {
                ForwardKernel::Decode(DecodeTiles::new(sized, rule, hardware)?)
            }
            false => ForwardKernel::Ampere(WarpTiles::new(sized, rule, hardware)?),
        };
        let backward_of = |problem: &Problem, rule: &Rule| match hopper.backward(problem, hardware) {
            _ if problem.is_cached() => Ok(BackwardKernels::None),
            true => BackwardTiles::of_pass(problem, rule, hardware).map(BackwardKernels::Hopper),
            false => WarpBackward::of_pass(problem, rule, hardware).map(BackwardKernels::Ampere),
        };
        if problem.is_batch_invariant {
            // Or short sequences, whose backward pass is smaller, would keep an engine that long ones must leave.
            backward_of(sized, rule)?;
        }
        let folded = Folded::suits(problem, rule).then(|| Folded::new(problem, rule));
        let of_folded = folded.and_then(|folded| backward_of(&folded.problem, &folded.rule).ok());
        let is_folded = of_folded.is_some();
        let backward = BackwardKernels::if_needed(of_folded.map_or_else(|| backward_of(problem, rule), Ok), problem)?;
        let short = (hopper != OnHopper::Both).then(|| ShortKernels::new(sized, rule, hardware)).flatten();
        Ok(Self { forward, backward, is_folded, short, bias: BiasGradient::new(problem, rule, hardware) })
    }

    fn wide(problem: &Problem, rule: &Rule, hardware: &Hardware, is_hopper: bool) -> Result<Self, Unfit> {
        let forward = ForwardKernel::Wide(WideTiles::of_forward(&problem.for_forward(), rule, hardware, is_hopper)?);
        // Hopper's backward takes far more shared memory than its forward.
        let kernels = |is_hopper| WideTiles::of_backward(problem, rule, hardware, is_hopper);
        let backward = match problem.is_cached() {
            true => BackwardKernels::None,
            false => BackwardKernels::if_needed(
                kernels(is_hopper).or_else(|_| kernels(false)).map(BackwardKernels::Wide),
                problem,
            )?,
        };
        Ok(Self { forward, backward, is_folded: false, short: None, bias: None })
    }

    pub fn is_forward_on_hopper(&self) -> bool {
        matches!(self.forward, ForwardKernel::Hopper(_) | ForwardKernel::Wide(WideTiles { is_hopper: true, .. }))
    }

    pub fn forward(&self, pass: Pass<'_>, targets: Targets<'_>) {
        let tokens = self.short.map_or(0, |short| short.tokens);
        let pass = pass.of_tier(Tier::Long(tokens));
        match self.forward {
            ForwardKernel::Hopper(tiles) => tiles.forward(pass, targets),
            ForwardKernel::Ampere(tiles) => tiles.forward(pass, targets),
            ForwardKernel::Decode(tiles) => tiles.forward(pass, targets),
            ForwardKernel::Wide(tiles) => tiles.forward(pass, targets),
        }
        self.short.inspect(|short| short.forward.forward(pass.of_tier(Tier::Short(tokens)), targets));
    }

    pub fn backward(&self, pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let all = pass.job.gradients;
        let Some(bias) = self.bias.filter(|bias| all.get(bias.capture).is_some_and(Option::is_some)) else {
            return self.main_backward(pass, tensors);
        };
        let (mut others, mut own) = (all.to_vec(), vec![None; all.len()]);
        own[bias.capture] = others[bias.capture].take();
        self.main_backward(Pass { job: Job { gradients: &others, ..pass.job }, ..pass }, tensors);
        bias.launch(Job { gradients: &own, ..pass.job }, tensors);
    }

    pub fn is_folded(&self) -> bool {
        self.is_folded
    }

    fn main_backward(&self, pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let launch = |pass: Pass<'_>, tensors: &BackwardTensors<'_>| self.launch_backward(pass, tensors);
        if self.is_folded {
            Folded::new(pass.job.problem, pass.job.rule).backward(pass, tensors, launch)
        } else {
            launch(pass, tensors)
        }
    }

    fn launch_backward(&self, pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let short = self.short.and_then(|short| Some((short.tokens, short.backward?)));
        let pass = pass.of_tier(Tier::Long(short.map_or(0, |(tokens, _)| tokens)));
        match &self.backward {
            BackwardKernels::Hopper(all) => BackwardTiles::backward(all, pass, tensors),
            BackwardKernels::Ampere(all) => WarpBackward::backward(all, pass, tensors),
            BackwardKernels::Wide(all) => WideTiles::backward(all, pass, tensors),
            BackwardKernels::None => unreachable!("the call was checked to have no gradient"),
        }
        // It must come last, since rounding the accumulator writes every query's gradient.
        short.inspect(|&(tokens, shape)| WarpBackward::backward(&[shape], pass.of_tier(Tier::Short(tokens)), tensors));
    }

    /// The most that a cube of any of the kernels takes, in bytes.
    pub fn shared_memory(&self) -> usize {
        let forward = match self.forward {
            ForwardKernel::Hopper(tiles) => tiles.layout().bytes,
            ForwardKernel::Ampere(tiles) => tiles.forward_layout().1,
            ForwardKernel::Decode(decode) => decode.layout().2,
            ForwardKernel::Wide(tiles) => tiles.layout().bytes,
        };
        let backward = match &self.backward {
            BackwardKernels::Hopper(all) => all.iter().map(|tiles| tiles.layout().bytes).max(),
            BackwardKernels::Ampere(all) => all.iter().map(|shape| shape.layout().bytes).max(),
            BackwardKernels::Wide(all) => all.iter().map(|tiles| tiles.layout().bytes).max(),
            BackwardKernels::None => None,
        };
        let short = self
            .short
            .map(|short| short.forward.forward_layout().1.max(short.backward.map_or(0, |shape| shape.layout().bytes)));
        backward.into_iter().chain(short).chain(self.bias.map(BiasGradient::shared_memory)).fold(forward, usize::max)
    }
}

/// A kernel's tiles, as queries by keys.
fn describe(tiling: Tiling) -> String {
    let (queries, keys) = tiling.orient(tiling.rows, tiling.columns);
    let packed = if tiling.packs_gqa() { " that hold the query heads of one key head" } else { "" };
    format!("tiles of {queries} x {keys}{packed}{}", if tiling.is_split { " and may be split" } else { "" })
}

impl fmt::Display for TensorCores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Operands { k, v, .. }, tiling) = match self.forward {
            ForwardKernel::Hopper(tiles) => (tiles.operands, tiles.tiling()),
            ForwardKernel::Wide(tiles) => (tiles.operands, tiles.tiling()),
            ForwardKernel::Ampere(tiles) | ForwardKernel::Decode(DecodeTiles { tiles, .. }) => {
                (tiles.operands, tiles.tiling(false))
            }
        };
        write!(f, "in {}, heads {} and {} wide, {}", k.format.name(), k.channels, v.channels, describe(tiling))?;
        match self.forward {
            ForwardKernel::Decode(decode) => write!(f, ", for each of {} decoding warps", decode.warps)?,
            ForwardKernel::Hopper(tiles) if tiles.is_paired => write!(f, ", in pairs of cubes")?,
            _ => (),
        }
        let backward = match &self.backward {
            BackwardKernels::Hopper(all) => Some(("Hopper", all[0].tiling(), all[0].kind)),
            BackwardKernels::Ampere(all) => Some(("Ampere", all[0].tiling(), all[0].kind)),
            BackwardKernels::Wide(all) => {
                Some((if all[0].is_hopper { "Hopper" } else { "Ampere" }, all[0].tiling(), BackwardKind::DkDv))
            }
            BackwardKernels::None => None,
        };
        if let Some((engine, tiling, kind)) = backward {
            let alone = if kind == BackwardKind::OneTile { ", each with all the keys of its sequence" } else { "" };
            let folded = if self.is_folded { ", with a group's heads as one" } else { "" };
            write!(f, "; backward on the {engine} engine, {}{alone}{folded}", describe(tiling))?;
        }
        self.short
            .iter()
            .try_for_each(|short| write!(f, "; small tiles for sequences of up to {} tokens", short.tokens))
    }
}
