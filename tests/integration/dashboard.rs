//! The dashboard's router. `tests/browser` tests its pages.

use axum::Router;
use durable::dashboard::Dashboard;
use reqwest::{Client, StatusCode, Url};
use serde_json::{Value, json};
use support::World;
use support::script::script;

use crate::assert_has;

pub async fn serve(routes: Router) -> (Client, Url) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(axum::serve(listener, routes).into_future());
    (Client::builder().no_proxy().tls_certs_only([]).build().unwrap(), url)
}

#[tokio::test]
async fn it_finds_all_its_assets_under_any_prefix() {
    let world = World::new().await;
    let router = Dashboard::new(&world.client().await).router();
    let nested = Router::new().nest("/t/{tenant}", router.clone()).nest_service("/a/b", router.clone());
    let (client, url) = serve(router.merge(nested)).await;
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/durable/src/dashboard/assets")).unwrap();
    let mut assets: Vec<String> = folder.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    assets.retain(|name| name != "index.html" && name != "types.d.ts");
    assert!(assets.iter().any(|name| name == "main.js"), "{assets:?}");
    for path in ["/", "/a/b", "/a/b/", "/t/javascript:a'&b"] {
        let page = url.join(path).unwrap();
        let response = client.get(page.clone()).send().await.unwrap();
        assert_has!(
            response.headers()["content-security-policy"].to_str().unwrap(),
            "default-src 'none'",
            "frame-ancestors 'none'"
        );
        let html = response.text().await.unwrap();
        let script = page.join(html.split('"').find(|part| part.ends_with("main.js")).unwrap()).unwrap();
        for name in
            assets.iter().map(String::as_str).chain(["../api/overview?minutes=5", "../api/queues", "../metrics"])
        {
            assert_eq!(
                client.get(script.join(name).unwrap()).send().await.unwrap().status(),
                StatusCode::OK,
                "{path} {name}"
            );
        }
    }
}

#[tokio::test]
async fn actions_need_to_be_enabled_and_to_come_from_its_own_page() {
    let world = World::new().await;
    let engine = world.client().await;
    script::start(&engine, "r", String::new()).await.unwrap();
    engine.declare(script::schedule("q", String::new()).cron("@yearly")).await.unwrap();
    let dashboard = Dashboard::new(&engine);
    let (client, url) =
        serve(dashboard.clone().allow_actions(true).router().nest("/read-only", dashboard.router())).await;
    let (own, marked) = (url.origin().ascii_serialization(), ("x-durable-action", "1"));
    let post = async |path: &str, headers: &[(&str, &str)]| {
        let request = headers
            .iter()
            .fold(client.post(url.join(path).unwrap()), |request, (name, value)| request.header(*name, *value));
        let action = if path.ends_with("run") { "cancel" } else { "pause" };
        request.json(&json!({ "id": "r", "name": "q", "action": action })).send().await.unwrap().status()
    };
    for path in ["api/run", "api/queue", "api/schedule"] {
        assert_eq!(post(&format!("read-only/{path}"), &[marked]).await, StatusCode::FORBIDDEN);
        for headers in [
            &[][..],
            &[marked, ("sec-fetch-site", "cross-site")],
            &[marked, ("sec-fetch-site", "same-site"), ("origin", &own)],
            &[marked, ("origin", "http://evil.example")],
            &[marked, ("origin", "null")],
        ] {
            assert_eq!(post(path, headers).await, StatusCode::FORBIDDEN, "{headers:?}");
        }
    }
    for path in ["start", "request", "complete", "workflow", "bulk", "bulk/dry-run", "bulk/stop"] {
        assert_eq!(post(&format!("read-only/api/{path}"), &[marked]).await, StatusCode::FORBIDDEN, "{path}");
        assert_eq!(post(&format!("api/{path}"), &[]).await, StatusCode::FORBIDDEN, "{path}");
    }
    assert_eq!(world.count("durable.actions").await + world.count("durable.queues").await, 0);
    assert_eq!(world.count("durable.schedules WHERE paused").await, 0);
    assert_eq!(post("api/run", &[marked, ("origin", &own)]).await, StatusCode::OK);
    assert_eq!(world.texts("SELECT operator FROM durable.actions").await, ["dashboard"]);
    for (path, view) in [("api/queue", "queues"), ("api/schedule", "schedules")] {
        assert!(post(path, &[marked, ("origin", &own)]).await.is_success(), "{path}");
        assert_eq!(world.count(&format!("durable.{view} WHERE paused")).await, 1);
    }

    for (query, status, why) in
        [("run?id=x", 404, "no run"), ("run?id=%00", 400, "NUL"), ("overview?minutes=0", 400, "intervals")]
    {
        let response = client.get(url.join(&format!("api/{query}")).unwrap()).send().await.unwrap();
        assert_eq!(response.status(), status);
        assert_has!(response.json::<Value>().await.unwrap()["error"], why);
    }
}

#[tokio::test]
async fn it_takes_any_payload_that_the_engine_does_and_no_filter_that_it_does_not_know() {
    let world = World::new().await;
    let engine = world.engine().size_limit(3 << 20).launch().await.unwrap();
    script::start(&engine, "r", String::new()).await.unwrap();
    let (client, url) = serve(Dashboard::new(&engine).allow_actions(true).router()).await;
    let post = async |path, body: Value| {
        let response =
            client.post(url.join(path).unwrap()).header("x-durable-action", "1").json(&body).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    // Each byte of these takes two in the request.
    let signal = |bytes: usize| json!({ "id": "r", "action": "signal", "name": "s", "json": json!("\\".repeat(bytes / 2 - 1)).to_string() });
    assert_eq!(post("api/run", signal(3 << 20)).await.0, 200);
    assert_has!(post("api/run", signal((3 << 20) + 2)).await.1, "the limit is 3145728");
    assert_has!(
        post("api/bulk", json!({ "action": "delete", "filter": [["stauts", "failed"]] })).await.1,
        "unknown condition"
    );
    assert_eq!(post("api/bulk", json!({ "action": "delete" })).await.0, 422);
    assert_eq!(world.count("durable.signals").await, 1);
}
