//! The routes, compression and keep-alive.

use crate::server::*;
use crate::support::agent::{ADDRESS, request};
use crate::support::{Agent, sandbox, sh};

#[test]
fn the_landing_page_leads_to_the_others_and_nothing_else_is_served() {
    sandbox::run(|| {
        let _agent = Agent::start("");
        let response = |line: &str| request(ADDRESS, line, "").unwrap();
        let landing = response("GET /").text();
        let links: Vec<_> = landing.split("href=\"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
        assert_eq!(links, ["metrics", "-/healthy", "-/ready"]);
        for link in links {
            assert_eq!(response(&format!("GET /{link}?ignored=1")).status, 200, "{link}");
            let head = response(&format!("HEAD /{link}"));
            assert!(head.status == 200 && head.body.is_empty() && head.head.contains("content-length: "), "{link}");
        }
        assert_eq!(["GET /../etc/passwd", "POST /-/reload"].map(|line| response(line).status), [404, 405]);
    });
}

#[test]
fn metrics_are_compressed_on_request_and_a_connection_serves_many_scrapes() {
    with_certificates(|| {
        let _server = Server::start(TLS);
        for (options, compressed) in [("", false), ("--compressed", true), ("-H 'Accept-Encoding: gzip;q=0'", false)] {
            let response = curl("https", "/metrics", options).text;
            assert!(
                response.contains("content-type: text/plain; version=0.0.4")
                    && response.contains("\nshmwarden_build_info")
            );
            assert_eq!(response.contains("content-encoding: gzip"), compressed, "{options}");
        }
        let three_scrapes = format!("{CURL} -o /dev/null -w '%{{num_connects}}' 'https://{ADDRESS}/metrics?[1-3]'");
        assert_eq!(sh(&three_scrapes), "100");
    });
}
