"""What the tests' small Hubs share: the headers that the real client needs."""

import hashlib
from http.server import BaseHTTPRequestHandler


def digest(content):
    return hashlib.sha1(content).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, content, headers=()):
        self.send_response(status)
        for name, value in dict(headers, ETag=digest(content)).items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
