//! Standing in for child workflows.
//!
//! A child that is replaced is still a run, of the workflow [`stand_in`]. So it is awaited, cancelled and counted as any other.

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Kit;
use crate::model::{NewChild, context};
use crate::{Ctx, Failure, Unchecked, Workflow, workflow};

/// Ends as the test has said, with an output or a failure that is given as JSON.
#[workflow(crate = crate, name = "durable.stand_in")]
pub(super) async fn stand_in(
    _cx: &mut Ctx<'_>,
    ending: Result<String, String>,
) -> Result<Unchecked<Box<RawValue>>, Failure> {
    match ending {
        Ok(output) => Ok(serde_json::from_str(&output)?),
        Err(failure) => Err(Failure::from_json(&failure)?),
    }
}

/// What a test has arranged for the children of one workflow.
#[derive(Default)]
pub(super) struct Script {
    /// How each ends. With `None`, its own workflow runs.
    ending: Option<Result<String, String>>,
    /// The ids of those that have been started. After a crash, a parent may try to start one again.
    ids: HashSet<String>,
    /// Their parameters, in order.
    inputs: Vec<String>,
}

impl Script {
    pub fn forget_starts(&mut self) {
        self.inputs.clear();
    }

    pub fn substitute(&mut self, id: &str, child: &NewChild) -> Option<NewChild> {
        if self.ids.insert(id.to_owned()) {
            self.inputs.push(context::split(child.input.clone()).0);
        }
        let input = json!({ "ending": self.ending.as_ref()? }).to_string();
        // The stand-in goes on its parent's queue, which the kit is known to serve.
        let NewChild { link, trace, tags, .. } = child;
        Some(NewChild {
            name: stand_in::NAME,
            input,
            link: *link,
            trace: trace.clone(),
            placement: Default::default(),
            tags: tags.clone(),
        })
    }
}

/// All children of the workflow `W`, of any run, from [`Kit::child`].
pub struct ChildControl<'k, W> {
    kit: &'k Kit,
    workflow: PhantomData<fn() -> W>,
}

impl Kit {
    /// Controls the children of this workflow. One that is replaced need not be registered, and may be only a declaration.
    ///
    /// ```no_run
    /// # use durable::{Ctx, Failure, workflow};
    /// # #[workflow] async fn screen(cx: &mut Ctx<'_>, user: u64) -> Result<bool, Failure> { Ok(true) }
    /// # #[workflow] async fn onboard(cx: &mut Ctx<'_>) -> Result<bool, Failure> { screen::child(cx, 7).await }
    /// # async fn test(kit: durable::testing::Kit) -> Result<(), durable::Error> {
    /// kit.child::<screen>().returns(false);
    /// assert!(!onboard::start(kit.engine(), "o").await?.result().await?);
    /// assert_eq!(kit.child::<screen>().inputs(), [serde_json::json!({"user": 7})]);
    /// # Ok(()) }
    /// ```
    pub fn child<W: Workflow>(&self) -> ChildControl<'_, W> {
        ChildControl { kit: self, workflow: PhantomData }
    }
}

impl<W: Workflow> ChildControl<'_, W> {
    fn edit<T>(&self, edit: impl FnOnce(&mut Script) -> T) -> T {
        edit(self.kit.controls.children.lock().entry(W::NAME).or_default())
    }

    /// Makes every child that is started from now on complete at once, with this output.
    ///
    /// # Panics
    ///
    /// If the output cannot be stored.
    #[track_caller]
    pub fn returns(&self, output: W::Output) -> &Self {
        match self.kit.engine.encoding().encode(format_args!("output of `{}`", W::NAME), W::OUTPUT, &output) {
            Ok(json) => self.edit(|script| script.ending = Some(Ok(json))),
            Err(error) => panic!("{error}"),
        }
        self
    }

    /// Makes every child that is started from now on fail at once.
    pub fn fails(&self, failure: impl Into<Failure>) -> &Self {
        let failure = self.kit.engine.encoding().keys.apply(|| failure.into().to_json());
        self.edit(|script| script.ending = Some(Err(failure)));
        self
    }

    /// Lets its own workflow run again.
    pub fn restore(&self) {
        self.edit(|script| script.ending = None);
    }

    /// The parameters of the children that have been started, replaced or not, as objects in the order of their starts. The list
    /// starts over each time that [`Kit::crash_everywhere`] runs its scenario.
    pub fn inputs(&self) -> Vec<Value> {
        self.edit(|script| script.inputs.iter().flat_map(|json| serde_json::from_str(json)).collect())
    }
}

impl<W: Workflow> fmt::Debug for ChildControl<'_, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChildControl").field(&W::NAME).finish()
    }
}
