//! Reading a filter from the pairs of a query string.

use crate::admin::{Cursor, Filter, Timestamp};
use crate::model::tags;
use crate::{Error, Status};

/// `status` and `tag` may come more than once.
pub(super) type Pairs = Vec<(String, String)>;

/// Returns the filter, and the cursor from which to go on.
pub(super) fn parse(pairs: Pairs) -> Result<(Filter, Option<Cursor>), Error> {
    let (mut filter, mut after) = (Filter::new(), None);
    for (name, value) in pairs {
        let time = || {
            let time = value.parse::<Timestamp>().map_err(|why| Error::invalid("time", format!("is not valid: {why}")));
            time.map(|time| Some(time.as_microsecond().max(0)))
        };
        match name.as_str() {
            "status" => filter.statuses.push(Status::parse(&value)),
            "workflow" => filter.workflow = Some(value),
            "queue" => filter.queue = Some(value),
            "prefix" => filter.id_prefix = Some(value),
            "tag" => filter.tags.push(tags::parse(&value)?),
            "paused" => filter.is_paused = true,
            "problem" => filter = filter.problem(value),
            "since" => filter.since = time()?,
            "stopped" => filter = filter.stopped(),
            "stopped_since" => filter.stopped.get_or_insert_default().0 = time()?,
            "after" => after = Some(value.parse()?),
            // A bulk action must not take a condition that it does not know for no condition.
            _ => return Err(Error::invalid("filter", format!("has the unknown condition {name:?}"))),
        }
    }
    Ok((filter, after))
}
