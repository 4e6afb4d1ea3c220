//! The measurements of a run, and the table of ratios.

use std::collections::HashMap;

/// The text of a table's cell, from its pass, that pass's work relative to forward, and its peer.
type Cell<'a> = &'a dyn Fn(&'static str, f64, Option<&str>) -> Option<String>;

/// A case, and the work of its forward pass in the unit of its suite's rate.
pub struct Line {
    pub name: String,
    pub work: f64,
}

/// Milliseconds by case, pass and side, for one suite.
pub struct Times {
    pub suite: &'static str,
    ms: HashMap<[String; 3], f64>,
}

impl Times {
    pub fn new(suite: &'static str) -> Self {
        Self { suite, ms: HashMap::new() }
    }

    /// Keeps a measurement, and prints it as a CSV row.
    pub fn record(&mut self, case: &str, pass: &str, who: &str, ms: f64) {
        println!("{},{case},{pass},{who},{ms:.5}", self.suite);
        self.ms.insert([case, pass, who].map(String::from), ms);
    }

    /// Keeps a CSV row that a peer has printed, and passes any other line on.
    pub fn read(&mut self, line: &str) {
        match line.split(',').collect::<Vec<_>>()[..] {
            [.., case, pass, who, ms] if let Ok(ms) = ms.parse() => self.record(case, pass, who, ms),
            _ => eprintln!("{line}"),
        }
    }

    pub fn get(&self, case: &str, pass: &str, who: &str) -> Option<f64> {
        self.ms.get(&[case, pass, who].map(String::from)).copied()
    }

    /// Prints a Markdown table: our rate, and how many times faster than each peer that is.
    pub fn print_ratios(&self, cases: &[Line], ours: &str, peers: &[&str]) {
        let is_decode = self.suite == "decode";
        let bytes = if ours == "ours-fp8" { "TB/s, counted as bf16" } else { "TB/s" };
        let (passes, rate, digits) = if is_decode { (1, bytes, 2) } else { (2, "TFLOP/s", 0) };
        let columns = || {
            [("fwd", 1.0), ("bwd", 2.5)].into_iter().take(passes).flat_map(|(pass, work)| {
                [None].into_iter().chain(peers.iter().copied().map(Some)).map(move |peer| (pass, work, peer))
            })
        };
        let ratio =
            |case: &Line, pass, peer| Some(self.get(&case.name, pass, peer)? / self.get(&case.name, pass, ours)?);
        let line = |first: &str, cell: Cell<'_>| {
            let cells: Vec<_> =
                columns().map(|(pass, work, peer)| cell(pass, work, peer).unwrap_or_default()).collect();
            println!("| {first} | {} |", cells.join(" | "));
        };
        println!();
        line(&format!("{}, {ours}", self.suite), &|pass, _, peer| {
            Some(peer.map_or(format!("{pass} {rate}"), |peer| format!("vs {peer}")))
        });
        line("---", &|_, _, _| Some("---:".into()));
        for case in cases {
            line(&case.name, &|pass, work, peer| match peer {
                Some(peer) => {
                    Some(format!("{:.2}x", self.get(&case.name, pass, peer)? / self.get(&case.name, pass, ours)?))
                }
                None => Some(format!("{:.digits$}", case.work * work / self.get(&case.name, pass, ours)? / 1e9)),
            });
        }
        let means: HashMap<_, _> = columns()
            .filter_map(|(pass, _, peer)| {
                let logs: Option<Vec<f64>> = cases.iter().map(|case| Some(ratio(case, pass, peer?)?.ln())).collect();
                Some(((pass, peer?.to_owned()), (logs?.iter().sum::<f64>() / cases.len() as f64).exp()))
            })
            .collect();
        line("geometric mean", &|pass, _, peer| Some(format!("{:.2}x", means.get(&(pass, peer?.to_owned()))?)));
        println!();
    }
}
