//! Letting a batch fill up, without waiting for anything that is not about to happen.

/// Yields to the other tasks that are ready to run, for as long as they raise `count` and it is below `most`. The runs of one batch tend
/// to do their next thing at the same time, and the first of them would otherwise go alone.
pub(crate) async fn yield_while_growing(count: impl Fn() -> usize, most: usize) {
    let mut seen = 0;
    while let now = count()
        && (seen + 1..most).contains(&now)
    {
        seen = now;
        tokio::task::yield_now().await;
    }
}
