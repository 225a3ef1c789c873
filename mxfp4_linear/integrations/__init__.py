"""Thin adapters to the frameworks that run models."""
