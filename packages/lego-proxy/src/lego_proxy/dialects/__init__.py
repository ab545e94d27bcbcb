"""The model APIs that harnesses speak. Each translates to and from `lego_proxy.messages` and knows no tokens."""
