//! Comparing a program's stored names and types with a file that is checked in.

mod compare;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use compare::Comparison;
pub use report::{Change, ManifestReport};
use serde::{Deserialize, Serialize};

use crate::round_trip::private::{Shapes, StoredShape};
use crate::worker::STEP_NAMES;
use crate::{Request, RoundTrip, Signal, Workflow};

/// The names and types that a program's runs are stored with: its workflows with their inputs and results, its signals, and
/// every step in the executable.
///
/// Compare it with a checked-in file, in a test, to find the changes that could stall a run in flight. That needs no database.
/// It does not see in what order a workflow calls its steps, for which there is [`ReplayCheck`](super::ReplayCheck).
///
/// ```no_run
/// # use durable::{Ctx, Failure, Signal, workflow};
/// # #[workflow] async fn checkout(cx: &mut Ctx<'_>) -> Result<(), Failure> { Ok(()) }
/// # const APPROVAL: Signal<bool> = Signal::new("approval");
/// durable::testing::Manifest::new().workflow::<checkout>().signal(APPROVAL).assert_safe("durable-manifest.json");
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct Manifest {
    format: Format,
    workflows: BTreeMap<String, WorkflowEntry>,
    /// For each name, the result of each function that has it.
    steps: BTreeMap<String, Vec<StoredShape>>,
    signals: BTreeMap<String, StoredShape>,
    types: Shapes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Format {
    #[serde(rename = "durable manifest 1")]
    First,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct WorkflowEntry {
    input: StoredShape,
    output: StoredShape,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    inline_steps: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    retired: BTreeSet<String>,
}

impl Default for Manifest {
    fn default() -> Self {
        Self::new()
    }
}

impl Manifest {
    /// A manifest with the step functions of this executable, and as yet no workflow or signal.
    pub fn new() -> Self {
        let (mut steps, mut types) = (BTreeMap::<String, Vec<StoredShape>>::new(), Shapes::default());
        for step in STEP_NAMES {
            let generic = || StoredShape::Unchecked("a generic type".to_owned());
            let shape = step.describe.map_or_else(generic, |describe| describe(&mut types));
            steps.entry(step.name.to_owned()).or_default().push(shape);
        }
        // The linker decides their order.
        for shapes in steps.values_mut() {
            shapes.sort_by_cached_key(|shape| format!("{shape:?}"));
            shapes.dedup();
        }
        Self { format: Format::First, workflows: BTreeMap::new(), steps, signals: BTreeMap::new(), types }
    }

    /// Adds a workflow.
    pub fn workflow<W: Workflow>(mut self) -> Self {
        let [input, output] = W::describe(&mut self.types);
        let [inline_steps, retired] =
            [W::INLINE_STEPS, W::RETIRED].map(|names| names.iter().map(|&it| it.to_owned()).collect());
        self.workflows.insert(W::NAME.to_owned(), WorkflowEntry { input, output, inline_steps, retired });
        self
    }

    /// Adds a signal, whose payloads runs may have received or not yet read.
    pub fn signal<T: RoundTrip>(mut self, signal: Signal<T>) -> Self {
        self.signals.insert(signal.name().to_owned(), T::__describe(&mut self.types));
        self
    }

    /// Adds a request, whose payloads runs may hold, and whose answers callers may ask for again.
    pub fn request<In: RoundTrip, Out: RoundTrip>(mut self, request: Request<In, Out>) -> Self {
        self.signals.insert(request.message_name(), In::__describe(&mut self.types));
        self.signals.insert(format!("{} (answer)", request.name()), Out::__describe(&mut self.types));
        self
    }

    /// Adds the type of the callbacks with this name.
    pub fn callback<T: RoundTrip>(mut self, name: &str) -> Self {
        self.signals.insert(format!("{name} (callback)"), T::__describe(&mut self.types));
        self
    }

    /// Compares this program with the file. With the environment variable `DURABLE_MANIFEST=write`, it writes the file
    /// instead. It prints what it could not check, which a test shows with `--nocapture`.
    ///
    /// # Panics
    ///
    /// If a change could stall a run in flight, with a line and a remedy for each. Also if the file cannot be read or written.
    #[track_caller]
    pub fn assert_safe(&self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        if std::env::var_os("DURABLE_MANIFEST").is_some_and(|mode| mode == "write") {
            return self.write(path).unwrap_or_else(|error| panic!("{error}"));
        }
        let report = self
            .compare(path)
            .unwrap_or_else(|error| panic!("{error}. To write it, run this with DURABLE_MANIFEST=write"));
        assert!(
            report.is_safe(),
            "{report}\nOnce no unfinished run is affected, run this with DURABLE_MANIFEST=write."
        );
        println!("{report}");
    }

    /// Finds what has changed since this file was written.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or is not a manifest.
    pub fn compare(&self, path: impl AsRef<Path>) -> io::Result<ManifestReport> {
        let read = || {
            let text = fs::read_to_string(&path)?;
            Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
        };
        read().map(|old| self.changes_since(&old)).map_err(|error| about("read", path.as_ref(), &error))
    }

    /// Writes the file, as JSON.
    ///
    /// # Errors
    ///
    /// If that fails.
    pub fn write(&self, path: impl AsRef<Path>) -> io::Result<()> {
        fs::write(&path, serde_json::to_string_pretty(self)? + "\n")
            .map_err(|error| about("write", path.as_ref(), &error))
    }

    fn changes_since(&self, old: &Self) -> ManifestReport {
        let mut comparison = Comparison::new(&old.types, &self.types);
        for (name, was) in &old.workflows {
            let place = format!("the workflow `{name}`");
            let Some(now) = self.workflows.get(name) else {
                let remedy = format!(
                    "If it was renamed, keep `#[workflow(name = \"{name}\")]`. Otherwise keep it until its runs have finished"
                );
                comparison.report(&place, "is gone, so no worker would take its runs", &remedy);
                continue;
            };
            comparison.inputs(&format!("the input of `{name}`"), &was.input, &now.input);
            comparison.shapes(&format!("the result of the workflow `{name}`"), &was.output, &now.output);
            let is_known = |step: &String| {
                self.steps.contains_key(step) || now.inline_steps.contains(step) || now.retired.contains(step)
            };
            was.inline_steps.iter().filter(|step| !is_known(step)).for_each(|step| step_is_gone(&mut comparison, step));
            for step in was.retired.iter().filter(|step| !is_known(step)) {
                let remedy = "Keep it in `retired` until the runs that have recorded it have finished";
                comparison.report(&format!("the step `{step}`"), &format!("is no longer retired by `{name}`"), remedy);
            }
        }
        for (name, results) in &old.steps {
            let is_listed =
                |workflow: &WorkflowEntry| workflow.retired.contains(name) || workflow.inline_steps.contains(name);
            match self.steps.get(name) {
                Some(now) => results
                    .iter()
                    .for_each(|was| comparison.any_of(&format!("the result of the step `{name}`"), was, now)),
                None if self.workflows.values().any(is_listed) => {}
                None => step_is_gone(&mut comparison, name),
            }
        }
        for (name, was) in &old.signals {
            let place = format!("the signal `{name}`");
            match self.signals.get(name) {
                Some(now) => comparison.shapes(&place, was, now),
                None => comparison.report(
                    &place,
                    "is gone, so runs that have received it would wait again",
                    "If it was renamed, keep its stored name",
                ),
            }
        }
        ManifestReport { changes: comparison.changes, not_checked: self.not_checked(), is_outdated: self != old }
    }

    fn not_checked(&self) -> Vec<String> {
        let inline = self.workflows.iter().flat_map(|(name, workflow)| {
            workflow.inline_steps.iter().map(move |step| format!("the result of the inline step `{step}` in `{name}`"))
        });
        let roots = (self.workflows.iter().flat_map(|(name, it)| [(name, &it.input), (name, &it.output)]))
            .chain(self.steps.iter().flat_map(|(name, results)| results.iter().map(move |shape| (name, shape))))
            .chain(&self.signals)
            .chain(&self.types.0);
        let by_hand = roots.flat_map(|(name, shape)| {
            compare::unchecked_in(shape).into_iter().map(move |it| format!("{it}, in `{name}`"))
        });
        Vec::from_iter(by_hand.chain(inline).collect::<BTreeSet<_>>())
    }
}

fn step_is_gone(comparison: &mut Comparison<'_>, name: &str) {
    let remedy = format!(
        "If it was renamed, keep `name = \"{name}\"`. If it was removed, add `retired = [\"{name}\"]` to each workflow that called it"
    );
    comparison.report(&format!("the step `{name}`"), "is gone", &remedy);
}

fn about(verb: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {verb} the manifest {}: {error}", path.display()))
}
