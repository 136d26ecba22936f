//! The page, and the files that it loads.

use axum::extract::OriginalUri;
use axum::http::{StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Response};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

macro_rules! embed {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("assets/", $name)))),+] };
}

const ASSETS: &[(&str, &str)] = &embed!(
    "actions.js",
    "api.js",
    "bulk.js",
    "chart.js",
    "dialog.js",
    "dom.js",
    "fleet.js",
    "format.js",
    "icon.svg",
    "main.js",
    "overview.js",
    "preview.js",
    "problems.js",
    "run.js",
    "runs.js",
    "style.css",
    "timeline.js",
    "update.js"
);

/// The characters that could break out of an HTML attribute, or that a browser reads as a slash.
const UNSAFE_IN_LINK: &AsciiSet = &CONTROLS.add(b'"').add(b'\'').add(b'<').add(b'>').add(b'&').add(b'\\');

/// Serves the page. Its links are relative, so that they work behind a proxy that adds a prefix of its own.
pub(super) async fn page(OriginalUri(uri): OriginalUri) -> Html<String> {
    let here = match uri.path().rsplit('/').next().unwrap_or_default() {
        "" => "./".to_owned(),
        last => format!("./{}/", utf8_percent_encode(last, UNSAFE_IN_LINK)),
    };
    Html(include_str!("assets/index.html").replace("\"./", &format!("\"{here}")))
}

pub(super) async fn asset(uri: Uri) -> Response {
    let Some((name, content)) = ASSETS.iter().find(|(name, _)| uri.path().rsplit('/').next() == Some(name)) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, kind)], *content).into_response()
}
